"""The checkpoints that the plug-in serves, by the class that their config names.

Each is tested in vLLM. One that `patch` covers may still read its cache's length, or change its
logits after the head, and would then be wrong here without a sign.
"""

_ATTENTION_ONLY = (
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "GptOssForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Olmo2ForCausalLM",
    "OlmoForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
_HYBRID = (
    "KimiLinearForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)

# By name, so that vLLM imports a class only in the processes that run it.
MODEL_CLASSES = {
    **dict.fromkeys(_ATTENTION_ONLY, "samebits.vllm.model:ExactModel"),
    **dict.fromkeys(_HYBRID, "samebits.vllm.model:ExactHybridModel"),
}
