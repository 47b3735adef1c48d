"""A short digest that shows whether two copies of a language model compute the same bits."""

from typing import Any

import torch
from torch import Tensor

_TOKENS = 80  # more than a delta rule's chunk
_STRIDE = 7919  # a prime, which spreads them over the vocabulary


@torch.no_grad()
def fingerprint(model: Any) -> str:
    """A digest of a causal language model's logits for a fixed sequence.

    It changes with the compute type, a backend, the GPU architecture and the weights it reaches.
    samebits-vllm logs its model's, to compare with the trainer's.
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
