"""What is particular to transformers. Only this package imports it."""
