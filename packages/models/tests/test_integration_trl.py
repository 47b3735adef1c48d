"""Real GRPO steps, with TRL's own defaults."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from samebits.logprob import selected_logprob
from samebits.models import UncoveredWarning, patch

from .tiny_models import VOCABULARY, tiny

WORDS = ["<pad>", "<eos>", *map(str, range(2, VOCABULARY))]


class RecordingTrainer(GRPOTrainer):
    """Keeps the log-ratios of the trainer's log-probs to the sampler's, which TRL doesn't keep."""

    def _generate_and_score_completions(self, inputs):
        steps = []
        head = self.model.get_output_embeddings()
        with head.register_forward_hook(lambda *call: steps.append(call[2][:, -1])):
            batch = super()._generate_and_score_completions(inputs)
        tokens, logits = batch["completion_ids"], torch.stack(steps, 1)
        logits = torch.nn.functional.pad(logits, (0, 0, 0, tokens.shape[1] - len(steps)))
        return batch | {"sampled": selected_logprob(logits, tokens, temperature=self.temperature)}

    def _compute_loss(self, model, inputs):
        self.inputs = inputs
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        results = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        log_ratios = results[0].detach() - self.inputs["sampled"]
        self.log_ratios.append(log_ratios[self.inputs["completion_mask"] != 0])
        return results


def train(model, folder, steps, temperature, learning_rate=1e-2, **options):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=model.device.type == "cpu",
        max_steps=steps,
        per_device_train_batch_size=16,
        max_completion_length=6,
        temperature=temperature,
        learning_rate=learning_rate,
        **quiet,
    )
    trainer = RecordingTrainer(
        model,
        lambda completion_ids, **_: [sum(x % 2 == 0 for x in ids) / 6 for ids in completion_ids],
        config,
        Dataset.from_dict({"prompt": ["5 6 7 8 9 10 11", "12 13"]}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
        **options,
    )
    trainer.log_ratios = []
    trainer.train()
    return torch.cat(trainer.log_ratios), [x["reward"] for x in trainer.state.log_history[:steps]]


def test_an_unpatched_models_ratio_is_not_1(tmp_path, device):
    log_ratios, _ = train(tiny(device=device, dtype=torch.float32), tmp_path, 1, 0.7)
    # The left-padded half of the rows drifts anywhere. The others' share follows the processor.
    assert (log_ratios != 0).float().mean() > 0.25


def test_the_ratio_is_1_while_the_model_learns(tmp_path, device):
    model = tiny(device=device, dtype=torch.float32)
    with patch(model):
        log_ratios, rewards = train(model, tmp_path, 8, 0.7, learning_rate=3e-3)
    assert len(log_ratios) > 500
    assert not log_ratios.any()
    assert min(rewards[-2:]) > rewards[0] + 0.15


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_next", {}), ("qwen3", {"peft_config": LoraConfig(target_modules="all-linear")})],
    ids=["hybrid", "lora"],
)
def test_other_models(tmp_path, family, options, device):
    model = tiny(family, device)
    with patch(model):
        log_ratios, _ = train(model, tmp_path, 2, 1.0, **options)
    assert len(log_ratios) > 100
    assert not log_ratios.any()


def test_a_dtype_that_is_not_the_trainers(tmp_path):
    model = tiny(dtype=torch.float32)
    with patch(model, dtype=torch.float16):  # TRL's autocast is to bfloat16
        assert not train(model, tmp_path, 1, 0.7)[0].any()


def test_float32_weights_with_lora_need_a_dtype(tmp_path):
    """Trainer puts its autocast around PEFT's forward, which `generate` doesn't call."""

    def log_ratios(**options):
        model, adapters = tiny(dtype=torch.float32), LoraConfig(target_modules=["q_proj"])
        with patch(model, **options):
            return train(model, tmp_path, 1, 0.7, peft_config=adapters)[0]

    with pytest.warns(UncoveredWarning, match="bfloat16 and torch.float32.*pass patch a dtype"):
        assert log_ratios().any()
    assert not log_ratios(dtype=torch.bfloat16).any()


@pytest.mark.parametrize(("divisor", "is_exact"), [(8.0, True), (6.0, False)])
@torch.no_grad()
def test_a_model_that_divides_its_logits_is_exact_or_named(divisor, is_exact):
    model, ids = tiny("granite", logits_scaling=divisor), torch.arange(1, 60)[None]
    uncovered = patch(model, on_uncovered="ignore").uncovered
    add_fused_lm_head(model)
    sampled = selected_logprob(model(ids).logits[:, :-1], ids[:, 1:])
    assert torch.equal(model(ids, labels=ids, fused_lm_head=True).log_probs, sampled) == is_exact
    assert list(uncovered) == ([] if is_exact else ["GraniteForCausalLM"])
