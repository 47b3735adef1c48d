"""verl's fused heads. Called for a model, they compute what that model's own head does."""

import warnings
from typing import Any

from torch import Tensor, nn

from samebits.core import FallbackWarning
from samebits.core.arguments import check_choice
from samebits.core.patching import PatchError, call_through, has_user_hooks
from samebits.logprob import linear_token_stats, token_stats
from samebits.logprob.integrations._model_head import UnfusableError, fused_head, own_logits
from samebits.logprob.integrations._shared import caller_variables, in_compute_dtype, model_of
from samebits.logprob.integrations._whole_graph import needs_no_model

Scores = tuple[Tensor, Tensor]  # log-probs and entropies


def head(
    hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> Scores:
    if (caller := _caller("verl.models.transformers.")) is not None:
        return _by_model(model_of(caller), hidden_states, vocab_weights, input_ids, temperature)
    return _fused(hidden_states, vocab_weights, input_ids, temperature=temperature)


def flat_head(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> Scores:
    reduction = reduction.lower()
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    if (caller := _caller("verl.models.transformers.")) is not None:
        labels = labels.reshape(hidden.shape[:-1])
        scores = _by_model(model_of(caller), hidden, weight, labels, temperature)
        logprob, entropy = (values.flatten() for values in scores)
    else:
        options = shard_options(weight.shape[0], dist_process_group)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        if options and hidden.requires_grad:
            # Every rank gets the whole gradient here, and Megatron goes on to add the ranks' up.
            hidden.register_hook(lambda gradient: gradient / dist_process_group.size())
        if (caller := _caller("verl.models.mcore.")) is not None:
            options |= _megatron_options(caller)
        logprob, entropy = _fused(
            hidden, weight, labels.flatten(), temperature=temperature, **options
        )
    return logprob if reduction == "none" else getattr(logprob, reduction)(), entropy


def shard_options(width: int, group: Any) -> dict[str, Any]:
    """Megatron's shards are equally wide, so no rank has to ask."""
    if group is None or group.size() == 1:
        return {}
    return {"group": group, "vocab_offset": group.rank() * width}


def _caller(package: str) -> dict[str, Any] | None:
    return None if needs_no_model() else caller_variables(package)


def _fused(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Scores:
    stats = linear_token_stats(*in_compute_dtype(hidden, weight), labels, **options)
    return stats.logprob, stats.entropy


def _by_model(
    model: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float
) -> Scores:
    try:
        if has_user_hooks(model.lm_head):
            raise UnfusableError("its LM head has hooks")
        hidden, logit_scale, softcap = fused_head(model, hidden)
    except UnfusableError as reason:
        return _unfused(model, hidden, labels, temperature, reason)

    def score(module: nn.Linear, hidden: Tensor) -> tuple[Tensor, ...]:
        # A weight that stays sharded belongs to another FSDP unit, and verl may have gathered it.
        own = weight if hasattr(module.weight, "device_mesh") else module.weight
        options = {"logit_scale": logit_scale, "softcap": softcap, "temperature": temperature}
        scores = _fused(hidden, own, labels, bias=module.bias, **options)
        return tuple(values.clone() for values in scores)  # FSDP may lose its hook on a view

    logprob, entropy = call_through(model.lm_head, score, hidden)
    return logprob, entropy


def _unfused(
    model: Any, hidden: Tensor, labels: Tensor, temperature: float, reason: UnfusableError
) -> Scores:
    refusal = f"{type(model).__name__}'s head can't be fused: {reason}"
    try:
        logits = own_logits(model, hidden)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise PatchError(f"{refusal}. Set use_fused_kernels=False") from error
    warnings.warn(f"{refusal}. Its whole logits are kept", FallbackWarning, stacklevel=2)
    stats = token_stats(logits, labels, temperature=temperature)
    return stats.logprob, stats.entropy


def _megatron_options(caller: dict[str, Any]) -> dict[str, Any]:
    """Megatron's own output layer may have a bias, and muP scales the logits."""
    if "output_layer" in caller:  # verl's output processor; its other callers have the model
        layer, config = caller["output_layer"], caller["config"]
    else:
        model = caller["self"] if "self" in caller else caller["model"]
        layer, config = getattr(model, "output_layer", None), model.config
    if layer is not None and not type(layer).forward.__module__.startswith("megatron.core."):
        raise PatchError(
            f"verl's fused head would skip the forward of the output layer, a "
            f"{type(layer).__name__}. Set use_fused_kernels=False"
        )
    bias = getattr(layer, "bias", None)
    return {
        "bias": bias
        if bias is not None and bias.numel()
        else None,  # Transformer Engine's is empty
        "logit_scale": config.mup_output_mult if getattr(config, "use_mup", False) else 1.0,
    }
