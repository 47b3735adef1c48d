"""Puts our models in the place of vLLM's, and settles an engine's options before it starts."""

from vllm import ModelRegistry
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from samebits.vllm.architectures import MODEL_CLASSES
from samebits.vllm.refusals import refuse_inexact_options

_update_config = VllmConfig.try_verify_and_update_config


def install() -> None:
    # Trainers name no class, so ours take the usual names.
    for architecture, model_class in MODEL_CLASSES.items():
        ModelRegistry.register_model(architecture, model_class)
    # vLLM's own hook is for one architecture, and we must see the others to refuse them.
    VllmConfig.try_verify_and_update_config = _verify_and_update_config


def _verify_and_update_config(config: VllmConfig) -> None:
    """vLLM calls it again in the engine's process, with its own defaults filled in."""
    if config.model_config is not None:
        refuse_inexact_options(config)
        _describe_our_model(config)
        _choose_defaults(config)
    _update_config(config)


def _describe_our_model(config: VllmConfig) -> None:
    model = config.model_config
    # This reaches a worker that didn't get the environment variable, as Ray's don't.
    model.model_class_overrides[model.architecture] = MODEL_CLASSES[model.architecture]
    model.model_arch_config.is_deepseek_mla = False  # the cache holds keys and values themselves
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    rope.pop("mrope_section", None)  # text has one position a token


def _choose_defaults(config: VllmConfig) -> None:
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE  # a graph replays the eager kernels, with their bits
    if compilation.cudagraph_mode in (None, CUDAGraphMode.FULL_AND_PIECEWISE):  # verl's default
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    if config.load_config.load_format == "auto":  # which would prefer Mistral's own files
        config.load_config.load_format = "hf"
    config.parallel_config.enable_batch_sharded_sampling = False
