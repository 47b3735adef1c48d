"""The options under which vLLM's log-probs wouldn't be the trainer's."""

from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from samebits.vllm.architectures import MODEL_CLASSES

_Check = tuple[str, object, str]  # an option's name, whether it's refused, and why


def refuse_inexact_options(config: VllmConfig) -> None:
    checks = [*_model(config), *_cache(config), *_parallelism(config), *_execution(config)]
    if lines := [f"  {option}: {reason}" for option, is_refused, reason in checks if is_refused]:
        raise ValueError("\n".join(["SAMEBITS_VLLM=1 can't give exact log-probs with:", *lines]))


def _model(config: VllmConfig) -> Iterator[_Check]:
    model = config.model_config
    name = model.architectures[0]
    ours = MODEL_CLASSES.get(name)
    yield "model", ours is None, f"{name} isn't one of {', '.join(sorted(MODEL_CLASSES))}"
    other_class = "it would run another model class"
    yield "model_impl", model.model_impl not in ("auto", "vllm"), other_class
    yield "model_class_overrides", model.model_class_overrides.get(name, ours) != ours, other_class
    yield "runner", model.runner_type != "generate", "only generation is covered"
    yield "quantization", model.quantization, f"the weights would be {model.quantization}"
    yield "dtype", model.dtype not in (torch.bfloat16, torch.float16), "use bfloat16 or float16"
    yield "masked_token_ids", model.masked_token_ids, "it changes even the raw log-probs"
    yield "load_format", config.load_config.load_format == "mistral", "use transformers' files"
    yield "enable_lora", config.lora_config, "adapters aren't served"
    yield "enable_prompt_embeds", model.enable_prompt_embeds, "prompts must be tokens"


def _cache(config: VllmConfig) -> Iterator[_Check]:
    cache, model = config.cache_config, config.model_config
    unrounded = ("auto", str(model.dtype).removeprefix("torch."))
    rounds = "the cache would round what it holds"
    yield "kv_cache_dtype", cache.cache_dtype not in unrounded, rounds
    yield "mamba_cache_dtype", cache.mamba_cache_dtype not in ("auto", "float32"), rounds
    wide = ("auto", "float32", getattr(model.hf_text_config, "mamba_ssm_dtype", None))
    yield "mamba_ssm_cache_dtype", cache.mamba_ssm_cache_dtype not in wide, rounds
    yield "use_replayssm", cache.use_replayssm, "it needs vLLM's own kernels"
    yield "kv_sharing_fast_prefill", cache.kv_sharing_fast_prefill, "it skips prompt tokens"
    elsewhere = "the cache must stay in this engine's memory"
    yield "kv_transfer_config", config.kv_transfer_config, elsewhere
    yield "kv_offloading_size", cache.kv_offloading_size is not None, elsewhere


def _parallelism(config: VllmConfig) -> Iterator[_Check]:
    parallel, reason = config.parallel_config, "only tensor parallelism is covered"
    for kind in ("pipeline", "data", "prefill_context", "decode_context"):
        option = f"{kind}_parallel_size"
        yield option, getattr(parallel, option) > 1, reason
    for option in ("enable_expert_parallel", "enable_dbo", "ubatch_size"):
        yield option, getattr(parallel, option), reason
    yield "enable_batch_sharded_sampling", parallel.enable_batch_sharded_sampling, reason


def _execution(config: VllmConfig) -> Iterator[_Check]:
    other_draw = "it draws tokens in another way"
    yield "speculative_config", config.speculative_config, other_draw
    yield "watermark_config", config.watermark_config, other_draw
    no_hook = "without Triton, this CPU's model runner takes no other sampler"
    yield "device", current_platform.uses_standalone_cpu_model_runner(), no_hook

    theirs, offload = "it needs vLLM's own layers", config.offload_config
    yield "VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT, theirs
    yield "attention_backend", config.attention_config.backend, theirs
    yield "cpu_offload_gb", offload.uva.cpu_offload_gb, theirs
    yield "offload_group_size", offload.prefetch.offload_group_size, theirs
    transfer = config.weight_transfer_config
    yield "weight_transfer_config", transfer and transfer.backend == "sharded_rdt", theirs
    routes = config.aux_output_config.enable_return_routed_experts
    yield "enable_return_routed_experts", routes, theirs

    compilation = config.compilation_config
    is_compiled = compilation.mode not in (None, CompilationMode.NONE)
    yield "compilation_config.mode", is_compiled, "the model isn't compiled: leave it unset"
    is_piecewise = compilation.cudagraph_mode == CUDAGraphMode.PIECEWISE
    whole = "graphs must be whole: use FULL_DECODE_ONLY, FULL or NONE"
    yield "compilation_config.cudagraph_mode", is_piecewise, whole
