"""A vLLM plug-in whose log-probs have the bits of a model under `samebits.models.patch`."""

import os

__all__ = ["register"]

_VARIABLE = "SAMEBITS_VLLM"


def register() -> None:
    """Turns the plug-in on if the environment variable `SAMEBITS_VLLM` is 1.

    You needn't call it: vLLM does, in each of its processes.

    Raises:
        ValueError: if the variable is neither 0 nor 1.
        RuntimeError: if it is 1, and vLLM's version isn't 0.35.
    """
    setting = os.environ.get(_VARIABLE) or "0"
    if setting == "0":
        return
    import vllm.plugins

    # vLLM would otherwise start without the plug-in, if a caller caught an error and tried again.
    vllm.plugins.plugins_loaded = False
    if setting != "1":
        raise ValueError(f"{_VARIABLE} must be 0 or 1, got {setting!r}")
    if not vllm.__version__.startswith("0.35."):
        raise RuntimeError(
            f"{_VARIABLE}=1 needs vLLM 0.35, whose runner and caches the plug-in knows, "
            f"got {vllm.__version__}"
        )
    from samebits.vllm.startup import install

    install()
    vllm.plugins.plugins_loaded = True
