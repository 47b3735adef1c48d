"""What is particular to diffusers. Only this package imports it."""
