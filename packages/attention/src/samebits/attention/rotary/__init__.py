"""`rope` and `write_kv`, which prepare attention's inputs. They are a portable operator."""
