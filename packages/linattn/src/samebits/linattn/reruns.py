"""Refuses to change a cache from code that activation checkpointing runs again in backward."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_NO_PASS = -1
# The backward pass that made a cache. Such a cache isn't the first run's, so that pass may change
# it. The key is its pool of lengths, since a compiled program's steps see only tensors.
_made_in = WeakIdKeyDictionary()


def note_new_cache(lengths: Tensor) -> None:
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != _NO_PASS:
        _made_in[lengths] = torch._C._current_graph_task_id()


def check_first_run(lengths: Tensor) -> None:
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass != _NO_PASS and backward_pass != _made_in.get(lengths):
        raise RuntimeError(
            "cache can't be changed during a backward pass: activation checkpointing would repeat "
            "a change that the forward pass has made. Use the cache outside the checkpointed "
            "function, or make it inside"
        )
