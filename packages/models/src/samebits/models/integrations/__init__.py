"""Patches for frameworks that build the model themselves."""
