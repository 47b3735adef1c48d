"""The leaf modules that a patch replaces, each recognised by what it computes."""
