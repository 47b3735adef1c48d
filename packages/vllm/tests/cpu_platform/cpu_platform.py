"""With this folder on the path, vLLM's GPU wheel runs on a CPU, with Triton interpreted."""


def class_name():
    return "interpreted.InterpretedPlatform"
