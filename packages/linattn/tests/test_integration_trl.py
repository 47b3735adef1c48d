"""A patched hybrid model, as TRL trains it."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samebits.core import trace
from samebits.core.patching import compose
from samebits.core.testing import integers
from samebits.core.testing.patches import assert_agree
from samebits.linattn.integrations.transformers import patch
from samebits.logprob.integrations.trl import patch as patch_logprob
from samebits.swiglu.integrations.transformers import patch as patch_swiglu

from .hybrid_models import logits, tiny

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz0123"]


class Unpadded:
    """Scores a batch without its padding: packed in one row, or one sample a call."""

    packs: bool

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
    ):
        real = attention_mask.bool()
        tokens, positions = input_ids[real][None], (real.cumsum(1) - 1)[real][None]
        sizes = [tokens.shape[1]] if self.packs else real.sum(1).tolist()
        outputs = [
            model(input_ids=ids, position_ids=at, labels=ids, fused_lm_head=True, use_cache=False)
            for ids, at in zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True)
        ]

        def padded(name):  # the head scores every token of a call but its first
            scores = torch.cat([torch.nn.functional.pad(x[name], (1, 0)) for x in outputs], 1)
            return scores.new_zeros(real.shape).masked_scatter(real, scores)[:, -logits_to_keep:]

        self.logprobs, self.rows_a_call = padded("log_probs"), len(real) // len(outputs)
        return self.logprobs, padded("entropy"), None


def grpo_step(folder, model, *, packs):
    """The log-probs of one real step, and how far it moved each weight."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class UnpaddedTrainer(Unpadded, GRPOTrainer):
        pass

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
    trainer = UnpaddedTrainer(
        model,
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        GRPOConfig(str(folder), use_cpu=True, bf16=False, **quiet, **sizes, **step),
        Dataset.from_dict({"prompt": ["a b c d e f", "x y"]}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
    )
    trainer.packs = packs
    trainer.train()
    assert trainer.rows_a_call == (4 if packs else 1)
    start = tiny().state_dict()
    moves = {name: x - start[name] for name, x in model.state_dict().items()}
    return {"logprobs": trainer.logprobs.detach(), **moves}


def test_a_real_grpo_step_on_packed_samples(tmp_path):
    expected = grpo_step(tmp_path, tiny(), packs=False)
    assert all(x.any() for x in expected.values())
    with pytest.raises(AssertionError, match=r"logprobs of size .* is off"):
        assert_agree(grpo_step(tmp_path, tiny(), packs=True), expected, 1e-2)

    model = tiny()
    patches = compose(lambda: patch(model), lambda: patch_swiglu(model), patch_logprob)
    with patches, trace() as records:
        assert_agree(grpo_step(tmp_path, model, packs=True), expected, 1e-3)
    backward = [record.op for record in records if record.direction == "backward"]
    # One call for four samples.
    assert backward == ["linear_logprob", "swiglu", "swiglu", "gdn", "causal_conv1d"]
    assert "cached_gdn" in {record.op for record in records}  # the rollout


@pytest.mark.parametrize("padding_free", [False, True])
def test_trls_collator_with_packed_examples(padding_free):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    model, lengths = tiny(), ([4, 1, 6], [3, 2])
    rows = [1 + integers((sum(each),), len(each), high=31) for each in lengths]
    collate = DataCollatorForLanguageModeling(0, padding_free=padding_free, pad_to_multiple_of=5)
    batch = collate(
        [{"input_ids": x.tolist(), "seq_lengths": n} for x, n in zip(rows, lengths, strict=True)]
    )
    samples = torch.cat(rows)[None].split([*lengths[0], *lengths[1]], 1)
    expected = torch.cat([logits(model, sample)[0] for sample in samples])
    patch(model)
    got = model(**batch).logits[batch["input_ids"] != 0]
    assert_agree({"logits": got.detach()}, {"logits": expected.detach()}, 2e-5)
