"""A patched transformers model, laid out for one rank of an engine. Nothing here imports vLLM."""
