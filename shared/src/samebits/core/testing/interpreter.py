"""Makes Triton's interpreter (TRITON_INTERPRET=1) round as a GPU does.

As shipped it doesn't fuse `tl.fma`, truncates to bfloat16, lets `tl.maximum` keep a NaN, ignores
the types of scalar arguments, and gives `tl.dot` to BLAS, with bfloat16 read as integers. It still
can't do other arithmetic in bfloat16: upcast first.
"""

import inspect
from dataclasses import replace
from functools import cache
from operator import index
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from samebits.core.numerics.reference import fma


@cache
def install_shim() -> None:
    InterpreterBuilder.create_fma = _fused_multiply_add
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    _sum_dots_in_order()
    interpreter.ReduceOps.sum = _sum_keeping_negative_zero
    _type_comparisons_as_booleans()
    _count_histograms_in_int32()
    interpreter.TensorDescHandle.validate = _check_descriptor
    _round_bfloat16_to_nearest()
    _allow_run_time_loop_bounds()
    _wrap_launches()
    _describe_each_type_once()
    # Only a debug build reads these checks' results, and they are a quarter of the time.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)


def _fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    if c.data.dtype != np.float32:
        raise NotImplementedError("the shim fuses float32 only")
    operands = (torch.from_numpy(np.array(x)) for x in np.broadcast_arrays(a.data, b.data, c.data))
    return TensorHandle(fma(*operands).numpy(), tl.float32)


def _sum_dots_in_order() -> None:
    """k ascends into one float32 accumulator, so no element depends on the tile around it.

    Tensor cores have that property too, but round differently: these are not a GPU's bits.
    """
    create_dot = InterpreterBuilder.create_dot

    def widened(operand: Any) -> Any:
        if operand.dtype.scalar == tl.bfloat16:
            return (operand.data.astype(np.uint32) << 16).view(np.float32)
        return operand.data.astype(np.float32)

    def ordered_dot(self: Any, a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
        if accumulator.data.dtype != np.float32 or a.dtype.scalar.primitive_bitwidth < 16:
            return create_dot(self, a, b, accumulator, *options)
        left, right = widened(a), np.ascontiguousarray(widened(b))
        total = accumulator.data.copy()
        for k in range(left.shape[-1]):
            total += left[..., :, k, None] * right[..., None, k, :]
        return TensorHandle(total, tl.float32)

    InterpreterBuilder.create_dot = ordered_dot


def _sum_keeping_negative_zero(reduction: Any, x: Any) -> Any:
    data = x.handle.data
    zero: Any = np.array(-0.0).astype(data.dtype)[()]  # NumPy would start from +0
    total = np.sum(data, axis=reduction.axis, keepdims=reduction.keep_dims, initial=zero)
    return reduction.to_tensor(total, x.dtype)


def _type_comparisons_as_booleans() -> None:
    """A comparison keeps its operands' type, which breaks `&` once a scalar one is broadcast."""
    binary_op = InterpreterBuilder.binary_op

    def typed_binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = binary_op(self, a, b, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = typed_binary_op


def _count_histograms_in_int32() -> None:
    """Triton 3.5 holds the counts as int64, and storing them overruns an int32 tensor."""
    histogram = InterpreterBuilder.create_histogram

    def narrow_histogram(self: Any, *arguments: Any) -> Any:
        return TensorHandle(histogram(self, *arguments).data.astype(np.int32), tl.int32)

    InterpreterBuilder.create_histogram = narrow_histogram


def _check_descriptor(descriptor: Any) -> None:
    """TMA's rules. Triton 3.5 wants strides of 16 elements, where they are of 16 bytes."""
    size = descriptor.base.dtype.element_ty.primitive_bitwidth // 8
    *outer, inner = (stride.data.item() * size for stride in descriptor.strides)
    if inner != size or any(x % 16 for x in (descriptor.base.data.item(), *outer)):
        raise ValueError("TMA needs contiguous rows that each start on a multiple of 16 bytes")


def _round_bfloat16_to_nearest() -> None:
    convert = interpreter._convert_float

    def convert_exactly(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.view(np.uint16).astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(data)).bfloat16()
            return rounded.view(torch.int16).numpy().view(np.uint16)
        return convert(data, source, target, rounding)

    interpreter._convert_float = convert_exactly


def _allow_run_time_loop_bounds() -> None:
    """NumPy 2.4 stopped turning an array of one element into an int."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, *scope: Any) -> None:
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def _wrap_launches() -> None:
    launch, patch_language = GridExecutor.__call__, interpreter._patch_lang
    patched: dict[int, Any] = {}

    def patch_once(function: Any) -> Any:
        # The interpreter patches the whole language on each call of a helper: most of its time.
        module = id(function.__globals__)
        if module not in patched:
            patched[module] = patch_language(function)
        return patched[module]

    def run(self: Any, *positional: Any, **named: Any) -> Any:
        patched.clear()
        types = inspect.get_annotations(self.fn, eval_str=True)
        typed = {name: _typed(value, types.get(name)) for name, value in named.items()}
        with np.errstate(all="ignore"):  # infinities and NaNs are ordinary values here
            return launch(self, *positional, **typed)

    GridExecutor.__call__, interpreter._patch_lang = run, patch_once


def _describe_each_type_once() -> None:
    """Every operation builds its result's type and shape anew, which outlasts its arithmetic."""
    build_block, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type = interpreter._get_np_dtype
    blocks: dict[Any, Any] = {}
    tensors: dict[str, Any] = {}
    numpy_types: dict[str, Any] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *map(index, shape))) not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def as_numpy(dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, as_numpy


def _typed(value: Any, annotation: Any) -> Any:
    if not isinstance(annotation, tl.dtype):
        return value
    data = np.array([value], dtype=interpreter._get_np_dtype(annotation))
    return tl.tensor(TensorHandle(data, annotation), annotation)
