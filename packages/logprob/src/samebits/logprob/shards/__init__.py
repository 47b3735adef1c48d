"""Logits whose vocabulary is cut into shards: by a process group, a DTensor or the caller."""
