"""Tiny random checkpoints, wide enough for four ranks."""

import copy

import torch
import transformers
from tiny_models import FAMILIES, VOCABULARY, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

from samebits.models import patch
from samebits.vllm.served.model import ServedModel
from samebits.vllm.served.ranks import Ranks

WIDER = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 160}
EXPERTS = {"moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 40}  # which two ranks can't split
# Small states, so that a page is short enough for the prefix cache to be hit.
GDN = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
GDN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
CHANGES = {
    "qwen3_moe": EXPERTS,
    "qwen3_next": GDN | SHARED,
    "qwen3_5_text": GDN,
    "qwen3_5_moe_text": FAMILIES["qwen3_5_text"] | GDN | SHARED,
    "kimi_linear": EXPERTS | {"num_key_value_heads": 4, "linear_num_heads": 4},
}
CHANGES["qwen3_5_moe_text"] |= {"num_experts": 8, "num_experts_per_tok": 2}
CHANGES["kimi_linear"] |= {"linear_head_dim": 16}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
VISION = {
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
    "gemma3": {
        "vision_config": SIGLIP | {"num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
}
ALL_FAMILIES = [*FAMILIES, "qwen3_5_moe_text", *VISION]
KINDS = ["qwen3", "qwen3_moe", "qwen3_5_text"]  # dense, experts and hybrid


def build(family, dtype=torch.bfloat16, **changes):
    if family not in VISION:
        return tiny(family, dtype=dtype, **WIDER | CHANGES.get(family, {}) | changes)
    text = build(f"{family}_text", dtype, **changes)
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), **VISION[family]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


def save(folder, family, **changes):
    build(family, **changes).save_pretrained(folder)
    words = ["<pad>", "<eos>", *map(str, range(2, changes.get("vocab_size", VOCABULARY)))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained(folder)
    return str(folder)


def load(folder, device="cpu", *, patched=True, dtype=torch.bfloat16):
    """As TRL does: with the class that the config names."""
    name = transformers.PreTrainedConfig.get_config_dict(folder)[0]["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=dtype).to(device)
    if patched:
        patch(model, on_uncovered="ignore")  # a vision tower is
    return model


def serve(like, ranks=Ranks(), max_length=256):  # noqa: B008
    """A rank's model without vLLM, before it has weights."""
    options = {"dtype": torch.bfloat16, "device": like.device, "max_length": max_length}
    return ServedModel(type(like), copy.deepcopy(like.config), ranks=ranks, **options)
