"""Hides the drift of a model's other operations, so that its sources can be told apart."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from samebits.core.arguments import check_choice

Function = Callable[..., Any]


def _spellings(names: str) -> tuple[Function, ...]:
    """Each operation as a function, a method and an exported program's operator, in place too."""
    owners = (torch, torch.linalg, functional, Tensor, torch.ops.aten)
    found = (
        getattr(x, name + end, None) for x in owners for name in names.split() for end in ("", "_")
    )
    return tuple(filter(callable, found))


# samebits' own references call none of these, so their bits stay as they are.
KINDS: Mapping[str, tuple[Function, ...]] = {
    "linear": _spellings(
        "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot inner vecdot addmm addmv "
        "addbmm baddbmm einsum tensordot multi_dot chain_matmul _grouped_mm "
        "multi_head_attention_forward"
    ),
    "attention": _spellings("scaled_dot_product_attention softmax multi_head_attention_forward"),
    "convolution": _spellings(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
    ),
    "norm": _spellings("layer_norm rms_norm group_norm mean var"),
    "pointwise": _spellings("silu gelu sigmoid softplus tanh cos sin"),
}
_NARROWED_BY_AUTOCAST = {
    *KINDS["linear"],
    *KINDS["convolution"],
    *_spellings("scaled_dot_product_attention"),
}
# Where a checkpoint that isn't reentrant starts. Later versions of torch add "_impl".
_NON_REENTRANT = max(x for x in vars(checkpoint) if x.startswith("_checkpoint_without_reentrant"))


def in_float64(*kinds: str) -> AbstractContextManager[object]:
    """Within this block, these kinds of operation run in float64 and are rounded back.

    Their order of summation then almost never shows, and the drift that remains comes from the
    rest. It is slow, and a diagnosis rather than a guarantee. What `torch.utils.checkpoint`
    recomputes is covered too, even after the block.

    Args:
        kinds: of "linear", "attention", "convolution", "norm" and "pointwise". All by default.
    """
    for kind in kinds:
        check_choice("kinds", kind, tuple(KINDS))
    return _Widening({function for kind in kinds or KINDS for function in KINDS[kind]})


class _Widening(TorchFunctionMode):
    def __init__(self, functions: Collection[Function]) -> None:
        self.functions = functions
        self._open: list[ExitStack] = []

    def __enter__(self) -> Any:
        """Backward runs outside any function mode, so a checkpointed function carries its own."""
        self._open.append(stack := ExitStack())
        # Each takes the function as its first argument: one reentrant, and one not.
        for owner, name in (
            (checkpoint.CheckpointFunction, "apply"),
            (checkpoint, _NON_REENTRANT),
        ):
            stack.enter_context(mock.patch.object(owner, name, self._binding(getattr(owner, name))))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().close()
        super().__exit__(*error)

    def _binding(self, start: Function) -> Function:
        def start_bound(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            def bound(*args: Any, **kwargs: Any) -> Any:
                with _Widening(self.functions):
                    return function(*args, **kwargs)

            return start(bound, *args, **kwargs)

        return start_bound

    def __torch_function__(
        self,
        function: Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        operation = getattr(function, "overloadpacket", function)
        if operation in self.functions and any(map(_is_narrow, tree_leaves((args, options)))):
            return _run_widened(operation, args, options)
        return function(*args, **options)


def _run_widened(function: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
    def widened(x: Tensor) -> Tensor:
        if not _is_narrow(x):
            return x
        if function in _NARROWED_BY_AUTOCAST and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return x.double()

    in_place = options.get("inplace") or re.search("[a-z]_$", function.__name__)
    target = args[0] if in_place else options.pop("out", None)
    wide_args = [x for x in tree_map_only(Tensor, widened, args) if not isinstance(x, torch.dtype)]
    wide_options = {name: x for name, x in options.items() if not isinstance(x, torch.dtype)}
    wide = (_grouped_product if function is torch._grouped_mm else function)(
        *wide_args, **tree_map_only(Tensor, widened, wide_options)
    )
    if target is not None:
        return (target if target.numel() else target.resize_(wide.shape)).copy_(wide)
    with torch.no_grad():  # for the dtype, which promotion, autocast and arguments decide
        plain = function(*args, **options)
    return tree_map(lambda x, like: None if x is None else x.to(like.dtype), wide, plain)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None) -> Tensor:
    """`torch._grouped_mm` has no float64 kernel."""
    if a.ndim != 2 or b.ndim != 3 or offs is None or bias is not None:
        raise NotImplementedError(
            "in_float64 covers grouped_mm only for [M, K] @ [E, K, N], with offs and no bias"
        )
    *groups, rest = a.tensor_split(offs.tolist())
    products = [rows @ weight for rows, weight in zip(groups, b, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), b.shape[2])])
