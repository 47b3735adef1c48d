"""Draws tokens from logits: the operator `sample`."""
