"""The LM head fused with the log-probs: a tensor-core operator with backends of its own."""
