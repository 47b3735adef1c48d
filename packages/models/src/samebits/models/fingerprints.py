"""A short digest that shows whether two copies of a language model compute the same bits."""

from typing import Any

import torch
from torch import Tensor

_TOKENS = 80  # more than a delta rule's chunk
_STRIDE = 7919  # a prime, which spreads them over the vocabulary


@torch.no_grad()
def fingerprint(model: Any) -> str:
    """Returns a short hash that shows whether two copies of a language model give the same bits.

    It hashes the logits of one fixed sequence. So it changes with the compute type, the backend,
    the GPU architecture and any weight that the sequence uses. samebits-vllm logs its own model's
    fingerprint as it starts, for you to compare with the trainer's.

    Args:
        model: a causal language model from transformers. If it trains under autocast, call this
            under the same autocast.
    """
    tokens = probe_tokens(model).to(model.device)
    return digest_of_logits(model(input_ids=tokens[None], use_cache=False).logits[0])


def probe_tokens(model: Any) -> Tensor:
    """From the first half of the vocabulary, since those that stand for images come last."""
    half = model.config.get_text_config().vocab_size // 2
    return torch.arange(_TOKENS, device="cpu") * _STRIDE % half


def digest_of_logits(logits: Tensor) -> str:
    from samebits.core import testing  # which importing this package shouldn't load

    return testing.fingerprint(logits)[:16]
