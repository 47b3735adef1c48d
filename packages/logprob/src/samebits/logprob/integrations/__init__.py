"""Patches for frameworks, one a module. Each needs the extra of its name."""
