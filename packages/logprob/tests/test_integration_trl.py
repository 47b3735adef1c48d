import pytest
import torch

from samebits.core import trace
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.logprob import linear_logprob
from samebits.logprob.integrations.trl import patch

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz0123456789+="]
EVERYTHING = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def tiny(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "vocab_size": len(WORDS)}
    config = LlamaConfig(**sizes, **ids, num_hidden_layers=1, initializer_range=0.3, **changes)
    return LlamaForCausalLM(config)


def grpo(folder, **options):
    """The logs of two real steps, and how far they moved each weight."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        max_steps=2,
        num_iterations=2,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        temperature=0.8,
        optim="sgd",
        learning_rate=0.01,  # so that no ratio comes near the clip, where gradients jump
        **options,
    )
    trainer = GRPOTrainer(
        tiny(),
        lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        config,
        Dataset.from_dict({"prompt": ["1 + 2 =", "a b"]}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
    )
    trainer.train()
    start, steps = tiny().state_dict(), trainer.state.log_history[:2]
    moves = {name: x - start[name] for name, x in trainer.model.state_dict().items()}
    names = ("entropy", "grad_norm")
    return moves | {name: torch.tensor([step[name] for step in steps]) for name in names}


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.03)])
def test_real_grpo_steps(tmp_path, bf16, tolerance):
    expected = grpo(tmp_path, bf16=bf16)
    assert expected["grad_norm"].min() > 0.01
    with patch() as handle, trace() as records:
        assert_agree(grpo(tmp_path, bf16=bf16), expected, tolerance)
    backward = [record.op for record in records if record.direction == "backward"]
    assert backward == ["linear_logprob"] * 2
    assert handle.calls["trl.trainer.utils._ChunkedLogProbFunction.apply"] >= 2


@pytest.mark.parametrize("outputs", [("log_probs",), EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("lists", [(), ("support_ids",), ("support_ids", "score_ids")], ids=str)
def test_every_option_of_the_fused_head(outputs, lists):
    from trl.trainer.utils import add_fused_lm_head

    model = tiny(final_logit_softcapping=3.0, logit_scale=0.7)
    model.lm_head.bias = torch.nn.Parameter(normal((len(WORDS),), 0))
    add_fused_lm_head(model, temperature=0.8, outputs=outputs)
    tokens = integers((4, 30), 1, high=len(WORDS))
    ids = (tokens[..., None] + torch.arange(4)) % len(WORDS)
    ids[0, :, 2:], ids[1, 5] = -1, -1
    labels, seen = tokens.masked_fill(torch.arange(30) < 3, -100), {}

    def run():
        given = dict(zip(lists, (ids, ids[..., 1:]), strict=False))
        seen.update(model(tokens, labels=labels, fused_lm_head=True, **given))
        return torch.cat([x.flatten() for x in seen.values() if x.requires_grad])

    def everything():
        return output_and_gradients(model, run) | {n: x.detach().float() for n, x in seen.items()}

    expected = everything()
    assert expected.keys() >= {*outputs}
    with patch():
        seen.clear()
        assert_agree(everything(), expected, 2e-5)


@pytest.mark.parametrize("rows", [0, 5])
def test_the_head_has_the_operators_bits_under_autocast(rows):
    from trl.kernels import ChunkedLogProbFunction

    hidden, weight = normal((rows, 16), 0).requires_grad_(), normal((40, 16), 1)
    targets = integers((rows,), 2, high=40)
    with patch(), torch.autocast("cpu", torch.bfloat16):
        logprob, *_ = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 0.8, 8)
    expected = linear_logprob(hidden.bfloat16(), weight.bfloat16(), targets, temperature=0.8)
    assert_same_bits(*((x, torch.autograd.grad(x.sum(), hidden)) for x in (logprob, expected)))


def test_a_weight_that_is_partitioned_again_before_backward():
    from trl.kernels import ChunkedLogProbFunction

    def gradient(partitioned):
        hidden, weight = (
            normal((5, 16), 0).requires_grad_(),
            torch.nn.Parameter(normal((40, 16), 1)),
        )
        weight.ds_id = 0  # DeepSpeed's mark
        logprob, *_ = ChunkedLogProbFunction.apply(hidden, weight, None, torch.arange(5), 1.0, 8)
        if partitioned:
            weight.data = torch.empty(0)
        return torch.autograd.grad(logprob.sum(), hidden)

    with patch():
        assert_same_bits(gradient(True), gradient(False))


def test_the_functions_of_logits():
    from trl.trainer import utils

    logits, ids = normal((2, 5, 40), 0).requires_grad_(), integers((2, 5, 3), 1, high=40)
    mask = integers(ids.shape, 2, high=2)

    def everything():
        one = {"index": ids[..., 0], "temperature": 0.7, "row_mask": mask[..., 0].float()}
        results = [
            utils.selective_log_softmax(logits, **one),
            utils.selective_log_softmax(logits, ids, row_mask=mask),
            utils.entropy_from_logits(logits),
            *utils.selective_log_softmax_and_entropy(logits, **one),
        ]
        assert not utils.selective_log_softmax_and_entropy(logits, ids[..., 0], False)[1].grad_fn
        return results, [torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in results]

    expected = everything()
    with patch() as handle, trace() as records:
        with patch() as again:
            assert again.replaced == handle.replaced
        torch.testing.assert_close(everything(), expected)
    assert list(handle.calls.values()) == [0, 2, 1, 2]
    assert {record.op for record in records} == {
        "selected_logprob",
        "logprob_and_entropy",
        "token_stats",
    }
    assert_same_bits(everything(), expected)
