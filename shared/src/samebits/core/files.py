"""Writes a file so that a reader, or a crash, never leaves half of it."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # else a symbolic link would be replaced, and its target left stale
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
