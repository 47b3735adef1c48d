"""Patches each model that verl's FSDP engine builds."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import check_choice
from samebits.core.patching import Patch, PatchError, Site, compose, function_site, install
from samebits.logprob.integrations._shared import caller_variables
from samebits.logprob.integrations.verl import patch as patch_logprobs
from samebits.logprob.integrations.verl import scaled_logits
from samebits.models.handle import OnUncovered
from samebits.models.patching import check_options
from samebits.models.patching import patch as patch_model

__all__ = ["patch"]

_ENGINE = "verl.workers.engine.fsdp.transformer_impl"
_MODELS = "verl.models.transformers.monkey_patch"
# Its probability is 0, as that of -inf is. But a prompt that holds such a token gives no NaN.
_MASKED_LOGIT = -(2.0**15)


def patch(
    *,
    dtype: torch.dtype | None = None,
    on_uncovered: OnUncovered = "warn",
    mask_vocabulary: bool = True,
) -> Patch:
    """Makes verl's FSDP engine patch each model that it builds, and score tokens as a sampler does.

    Call it in every worker process before the engine is made, from a module that
    `VERL_USE_EXTERNAL_MODULES` names.

    Args:
        dtype: None, or the type that the engine computes in, which is its `param_dtype`.
        on_uncovered: as for `samebits.models.patch`.
        mask_vocabulary: whether the trainer gives no probability to the tokens that verl keeps vLLM
            from sampling: the ids that the tokenizer lacks, and the placeholders of images and
            videos. Turn it off for a sampler that may draw them.

    Returns:
        A handle. Undoing it leaves the models that have been built patched.
    """
    check_options(dtype, on_uncovered)
    check_choice("mask_vocabulary", mask_vocabulary, (True, False))
    theirs = importlib.import_module(_MODELS).apply_monkey_patch
    options = {
        "theirs": getattr(theirs, "original", theirs),
        "options": {"dtype": dtype, "on_uncovered": on_uncovered},
        "mask_vocabulary": mask_vocabulary,
    }
    prepare = function_site(_MODELS, "apply_monkey_patch", theirs)
    sites = [
        prepare._replace(function=_prepare, options=options),
        function_site(_ENGINE, "_scale_logits_by_temperature", _scale),
    ]
    return compose(patch_logprobs, partial(install, sites, wanted="verl's FSDP engine"))


def _prepare(
    *args: Any, theirs: Any, options: dict[str, Any], mask_vocabulary: bool, **kwargs: Any
) -> None:
    """verl calls it on a model that it has just loaded, before adapters and sharding."""
    theirs(*args, **kwargs)
    model, caller = args[0] if args else kwargs["model"], caller_variables(_ENGINE)
    engine = None if caller is None else caller["self"]
    if engine is not None and engine.model_config.model_type == "language_model":
        _check_dtype(options["dtype"], engine.engine_config)
        if mask_vocabulary:
            _mask_unsampled_tokens(model.get_output_embeddings(), engine.model_config)
        name = "prepare_model_outputs"
        install([Site(name, engine, name, _outputs_without_padding, {})], wanted="engine")
    patch_model(model, **options)


def _check_dtype(dtype: torch.dtype | None, config: Any) -> None:
    if dtype is None:
        return
    to_dtype = importlib.import_module("verl.utils.torch_dtypes").PrecisionType.to_dtype
    theirs = to_dtype((config.mixed_precision or {}).get("param_dtype", "bf16"))
    if dtype is not theirs:
        raise PatchError(
            f"dtype must be None or the engine's mixed_precision.param_dtype, {theirs}, since FSDP "
            f"rounds each layer's input to that; got {dtype}"
        )


def _mask_unsampled_tokens(head: Any, config: Any) -> None:
    """By a bias, which fused heads read too, and which isn't trained, saved or sent to vLLM."""
    if config.tokenizer is None:
        return
    bias = torch.zeros(head.out_features, dtype=head.weight.dtype)
    bias[len(config.tokenizer) :] = _MASKED_LOGIT
    token_id = importlib.import_module("verl.utils.tokenizer").get_processor_token_id
    for kind in ("image", "video"):
        if (placeholder := token_id(config.processor, kind)) is not None:
            bias[placeholder] = _MASKED_LOGIT
    if not bias.any():
        return
    if head.bias is not None:
        raise PatchError(
            "mask_vocabulary must be False for an LM head that has a bias of its own, and then the "
            "trainer gives some probability to tokens that vLLM doesn't sample"
        )
    del head.bias
    head.register_buffer("bias", bias, persistent=False)


def _scale(logits: Tensor, temperature: Tensor, *, is_unit_temperature: bool) -> Tensor:
    return logits if is_unit_temperature else scaled_logits(logits, temperature.clamp(min=1e-8))


def _outputs_without_padding(
    engine: Any,
    output: Any,
    output_args: dict[str, Any],
    micro_batch: Any,
    logits_processor_func: Any,
) -> Any:
    """verl would score a copy of a padded batch's divided logits, which has lost the undivided."""
    is_padded = "temperature" in output_args
    if is_padded and output.logits is not None and not output_args["temperature_is_one"]:
        lengths = micro_batch["input_ids"].offsets().diff()
        real = torch.arange(output.logits.shape[1], device=lengths.device) < lengths[:, None]
        output.logits = output.logits[real][None]
        temperatures = output_args["temperature"].repeat_interleave(lengths)
        output_args = output_args | {"temperature_rmpad": temperatures, "pad_size": 0}
        assign = importlib.import_module("verl.utils.tensordict_utils").assign_non_tensor
        micro_batch = assign(micro_batch.copy(), use_remove_padding=True)
    theirs = type(engine).prepare_model_outputs
    return theirs(engine, output, output_args, micro_batch, logits_processor_func)
