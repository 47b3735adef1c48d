"""The config that a trainer would load for an engine's checkpoint."""

from typing import Any

from vllm.config import ModelConfig


def trainers_config(model_class: Any, options: ModelConfig) -> Any:
    """Read again, since vLLM edits its copy, and has classes of its own for some."""
    config = model_class.config_class.from_pretrained(
        options.hf_config_path or options.model,
        revision=options._hf_config_revision or options.revision,  # each repository has its own
        token=options.hf_token,
    )
    if callable(options.hf_overrides):
        return options.hf_overrides(config)
    rope = dict(getattr(config.get_text_config(), "rope_parameters", None) or {})
    options._apply_dict_overrides(config, options.hf_overrides)
    if "rope_theta" in rope:  # an override that adds YaRN usually leaves it out
        config.get_text_config().rope_parameters.setdefault("rope_theta", rope["rope_theta"])
    return config
