"""Log-probs and entropies for verl's engines."""

import importlib.util
import os
import sys
from typing import Any

from torch import Tensor

from samebits.core.arguments import check_choice
from samebits.core.patching import Patch, function_site, install
from samebits.logprob import linear_token_stats, selected_logprob
from samebits.logprob.integrations._shared import in_compute_dtype, row_stats

__all__ = ["patch"]

_FUNCTIONAL = "verl.utils.torch_functional"
_PARALLEL = "verl.utils.megatron.tensor_parallel"


def patch() -> Patch:
    """Replaces verl's functions of logits, their Megatron twins and its two fused heads.

    Call it in every worker process, before the engine is made: an engine keeps the entropy
    function that it first saw.
    """
    sites = [
        function_site(_FUNCTIONAL, "logprobs_from_logits", _logprob),
        function_site(_FUNCTIONAL, "entropy_from_logits", _entropy),
        function_site(_FUNCTIONAL, "entropy_from_logits_with_chunking", _chunked_entropy),
        function_site(_FUNCTIONAL, "calculate_sum_pi_squared_from_logits", _squares),
        function_site(
            "verl.utils.experimental.torch_functional", "FusedLinearForPPO.forward", _head
        ),
        function_site(
            "verl.utils.kernel.linear_cross_entropy",
            "linear_cross_entropy",
            _flat_head,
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


def _logprob(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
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


def _shard(width: int, group: Any) -> dict[str, Any]:
    """Megatron's shards are equally wide, so no rank has to ask."""
    if group is None or group.size() == 1:
        return {}
    return {"group": group, "vocab_offset": group.rank() * width}


def _megatron_shard(logits: Tensor) -> dict[str, Any]:
    return _shard(logits.shape[-1], sys.modules[_PARALLEL].mpu.get_tensor_model_parallel_group())


def _shard_logprob(logits: Tensor, labels: Tensor) -> Tensor:
    return selected_logprob(logits, labels, **_megatron_shard(logits))


def _shard_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    return row_stats(vocab_parallel_logits, **_megatron_shard(vocab_parallel_logits)).entropy


def _shard_chunked_entropy(vocab_parallel_logits: Tensor, chunk_size: int = 2048) -> Tensor:
    return _shard_entropy(vocab_parallel_logits)


def _shard_squares(vocab_parallel_logits: Tensor) -> Tensor:
    return row_stats(vocab_parallel_logits, **_megatron_shard(vocab_parallel_logits)).sum_p_squared


def _head(
    hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    hidden, weight = in_compute_dtype(hidden_states, vocab_weights)
    stats = linear_token_stats(hidden, weight, input_ids, temperature=temperature)
    return stats.logprob, stats.entropy


def _flat_head(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    reduction = reduction.lower()
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    hidden, weight = in_compute_dtype(hidden.reshape(-1, hidden.shape[-1]), weight)
    shard = _shard(weight.shape[0], dist_process_group)
    if shard and hidden.requires_grad:
        # Every rank gets the whole gradient here, and Megatron goes on to add the ranks' up.
        hidden.register_hook(lambda gradient: gradient / dist_process_group.size())
    stats = linear_token_stats(hidden, weight, labels.flatten(), temperature=temperature, **shard)
    logprob = stats.logprob if reduction == "none" else getattr(stats.logprob, reduction)()
    return logprob, stats.entropy
