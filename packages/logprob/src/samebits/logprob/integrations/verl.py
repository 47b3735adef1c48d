"""Log-probs and entropies for verl's engines."""

import importlib.util
import os
import sys
from typing import Any

from torch import Tensor

from samebits.core.patching import Patch, function_site, install
from samebits.logprob import selected_logprob
from samebits.logprob.integrations._shared import row_stats
from samebits.logprob.integrations._verl_heads import flat_head, head, shard_options

__all__ = ["patch"]

_FUNCTIONAL = "verl.utils.torch_functional"
_UNSCALED = "_samebits_unscaled"
_PARALLEL = "verl.utils.megatron.tensor_parallel"


def patch() -> Patch:
    """Makes verl's engines in this process compute log-probs and entropies with samebits.

    It replaces verl's functions of logits, their versions for Megatron's vocabulary shards, and its
    two fused LM heads. Their results are then float32, and don't depend on the batch. Call it in
    every worker process before the engine is made, since an engine keeps the entropy function that
    it first saw. `samebits.models.integrations.verl.patch` calls it for you.

    Returns:
        A handle, whose `undo()` brings verl's functions back.

    Raises:
        PatchError: if this version of verl lacks those functions, or gives them other parameters.
    """
    sites = [
        function_site(_FUNCTIONAL, "logprobs_from_logits", _logprob),
        function_site(_FUNCTIONAL, "entropy_from_logits", _entropy),
        function_site(_FUNCTIONAL, "entropy_from_logits_with_chunking", _chunked_entropy),
        function_site(_FUNCTIONAL, "calculate_sum_pi_squared_from_logits", _squares),
        function_site(
            "verl.utils.experimental.torch_functional", "FusedLinearForPPO.forward", head
        ),
        function_site(
            "verl.utils.kernel.linear_cross_entropy",
            "linear_cross_entropy",
            flat_head,
            declared_by="LinearCrossEntropy.forward",
        ),
    ]
    if importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core"):
        sites += [
            function_site(_PARALLEL, "vocab_parallel_log_probs_from_logits", _shard_logprob),
            function_site(_PARALLEL, "vocab_parallel_entropy", _shard_entropy),
            function_site(
                _PARALLEL, "vocab_parallel_entropy_with_chunking", _shard_chunked_entropy
            ),
            function_site(_PARALLEL, "vocab_parallel_sum_pi_squared", _shard_squares),
        ]
    return install(sites, wanted="log-prob function in verl")


def scaled_logits(logits: Tensor, temperature: Tensor) -> Tensor:
    """`logits / temperature`, whose log-probs come from the undivided ones, as a sampler's do."""
    scaled = logits / temperature.to(logits.dtype)
    vars(scaled)[_UNSCALED] = logits, temperature.squeeze(-1), scaled._version
    return scaled


def _logprob(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    if hasattr(logits, _UNSCALED):
        unscaled, temperature, version = getattr(logits, _UNSCALED)
        if logits._version == version:
            return selected_logprob(unscaled, labels, temperature=temperature)
    # verl itself overwrites the logits only with flash-attn, and other callers may count on that.
    overwrites = (
        sys.modules[_FUNCTIONAL].FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
        and os.environ.get("VERL_DISABLE_FLASH_ATTN_CE") != "1"
    )
    return selected_logprob(logits, labels, inplace_backward=inplace_backward and overwrites)


def _entropy(logits: Tensor) -> Tensor:
    return row_stats(logits).entropy


def _chunked_entropy(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    return _entropy(logits)


def _squares(logits: Tensor) -> Tensor:
    return row_stats(logits).sum_p_squared


def _megatron_shard(logits: Tensor) -> dict[str, Any]:
    group = sys.modules[_PARALLEL].mpu.get_tensor_model_parallel_group()
    return shard_options(logits.shape[-1], group)


def _shard_logprob(logits: Tensor, labels: Tensor) -> Tensor:
    return selected_logprob(logits, labels, **_megatron_shard(logits))


def _shard_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    return row_stats(vocab_parallel_logits, **_megatron_shard(vocab_parallel_logits)).entropy


def _shard_chunked_entropy(vocab_parallel_logits: Tensor, chunk_size: int = 2048) -> Tensor:
    return _shard_entropy(vocab_parallel_logits)


def _shard_squares(vocab_parallel_logits: Tensor) -> Tensor:
    return row_stats(vocab_parallel_logits, **_megatron_shard(vocab_parallel_logits)).sum_p_squared
