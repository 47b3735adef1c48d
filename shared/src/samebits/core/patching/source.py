"""Recognises a method by its source, for a patch that rewrites all of it."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Collection
from functools import cache
from typing import Any

from samebits.core.patching.sites import PatchError


def known_digest(name: str, cls: type, method: str, known: Collection[str]) -> str:
    """The digest of a class's method, which must be one that the replacement was written for."""
    found = digest(getattr(cls, method, None))
    if found not in known:
        raise PatchError(
            f"{name} has an unknown layout: {cls.__module__}.{cls.__name__}.{method} ({found}) "
            "isn't code that this patch was written for, so replacing it could change the model"
        )
    return found


@cache
def digest(function: Any) -> str:
    """A hash of a function's source, less its decorators, annotations, docstring and comments."""
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return "no source"
    if not isinstance(tree, ast.FunctionDef):
        return "no source"
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    body = tree.body if ast.get_docstring(tree) is None else tree.body[1:]
    text = "\n".join(ast.unparse(node) for node in (tree.args, *body))
    return hashlib.sha256(text.encode()).hexdigest()[:12]
