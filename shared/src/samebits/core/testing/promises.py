"""The hard cases that every operator must pass, each a function of a `Case` and a device.

The backend is the one that `use_backend` names.
"""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config as functorch_config

from samebits.core import fast_path
from samebits.core.op import Op
from samebits.core.settings import requested_backend, trace, use_backend
from samebits.core.suite import Case, Inputs, Results, tensors_of, upstream_gradients
from samebits.core.testing.bits import assert_same_bits


def views_match_their_copies(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    expected = case.evaluate(inputs)
    for view in (_at_odd_offset, _with_gaps, _transposed, _lazily_negated):
        viewed = _mapped(inputs, view)
        outputs = tensors_of(case.run(**viewed))
        upstream = [grad if grad is None else view(grad) for grad in upstream_gradients(outputs)]
        results = Results(outputs, case.gradients(viewed, outputs, upstream))
        assert_same_bits(results, expected, label=view.__name__)


def upstream_of_stride_zero_matches_dense(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    outputs = tensors_of(case.run(**inputs))
    ones = [out.new_ones(()).expand_as(out) if out.requires_grad else None for out in outputs]
    dense = [grad if grad is None else grad.contiguous() for grad in ones]
    assert_same_bits(case.gradients(inputs, outputs, ones), case.gradients(inputs, outputs, dense))


def backward_repeats_and_leaves_inputs_alone(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    first, second = tensors_of(case.run(**inputs)), tensors_of(case.run(**inputs))
    upstream = upstream_gradients(first)
    expected = case.gradients(inputs, first, upstream)
    assert_same_bits(case.gradients(inputs, first, upstream), expected, label="again")
    assert_same_bits(case.gradients(inputs, second, upstream), expected, label="a second loss")
    assert_same_bits(inputs, case.inputs_on(device), nan_payload=True, label="inputs")
    assert_same_bits(upstream, upstream_gradients(first), label="upstream gradients")


def an_unused_output_acts_as_a_zero_gradient(case: Case, device: torch.device) -> None:
    """torch.compile passes zeros where eager mode passes nothing, so the two must agree."""
    inputs = case.inputs_on(device)
    outputs = tensors_of(case.run(**inputs))
    upstream = upstream_gradients(outputs)
    for kept in (grad for grad in upstream if grad is not None):
        absent = [grad if grad is kept else None for grad in upstream]
        zeros = [g if g is kept or g is None else torch.zeros_like(g) for g in upstream]
        assert_same_bits(
            case.gradients(inputs, outputs, absent), case.gradients(inputs, outputs, zeros)
        )


def zero_rows_give_empty_outputs_and_zero_gradients(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    full = case.evaluate(inputs)
    batched = {name: inputs[name] for name in case.batched}
    empty = case.evaluate(inputs | _mapped(batched, lambda tensor: tensor[:0]))
    assert_same_bits(empty.outputs, [output[:0] for output in full.outputs])
    for name, grad, like in zip(case.differentiable, empty.grads, full.grads, strict=True):
        assert_same_bits(grad, like[:0] if name in batched else torch.zeros_like(like), label=name)


def second_order_gradients_raise(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    leaves = [inputs[name] for name in case.differentiable]
    loss = tensors_of(case.run(**inputs))[0].sum()
    grads = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    penalty = sum(grad.square().sum() for grad in grads)
    _assert_raises(RuntimeError, "second-order", (loss + penalty).backward)


def mixed_devices_and_float64_are_named(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    names = [name for name, value in inputs.items() if isinstance(value, Tensor)]
    for name in names[1:]:
        _assert_raises(ValueError, name, case.run, **inputs | {name: inputs[name].to("meta")})
    _assert_raises(TypeError, names[0], case.run, **inputs | {names[0]: inputs[names[0]].double()})


def the_trace_shows_the_backend(case: Case, device: torch.device) -> None:
    with trace() as records:
        case.evaluate(case.inputs_on(device))
    backend = requested_backend(None)
    ran = {(record.direction, record.backend) for record in records}
    assert ran == {("forward", backend), ("backward", backend)}, ran


def autocast_changes_nothing(case: Case, device: torch.device) -> None:
    expected = case.evaluate(case.inputs_on(device))
    with torch.autocast(device.type, dtype=torch.bfloat16):
        assert_same_bits(case.evaluate(case.inputs_on(device)), expected)


def default_device_and_dtype_change_nothing(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    expected, usual = case.evaluate(inputs), torch.get_default_dtype()
    upstream = upstream_gradients(expected.outputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            outputs = tensors_of(case.run(**inputs))
            results = Results(outputs, case.gradients(inputs, outputs, upstream))
    finally:
        torch.set_default_dtype(usual)
    assert_same_bits(results, expected)


def inference_mode_changes_nothing(case: Case, device: torch.device) -> None:
    expected = tensors_of(case.run(**case.inputs_on(device)))
    with torch.inference_mode():
        assert_same_bits(tensors_of(case.run(**case.inputs_on(device))), expected)


def compiling_changes_nothing(case: Case, device: torch.device) -> None:
    """The second batch size makes the compiler trace with symbolic shapes."""
    # Inductor takes long on a CPU, and has nothing to generate here; the GPU suite uses it.
    compiler = "aot_eager" if device.type == "cpu" else "inductor"
    compiled = _compiled(case, backend=compiler)
    inputs = case.inputs_on(device)
    doubled = _mapped({name: inputs[name] for name in case.batched}, lambda x: torch.cat([x, x]))
    with functorch_config.patch(donated_buffer=False):  # cases retain their graph
        for batch in (inputs, inputs | doubled):
            assert_same_bits(case.evaluate(batch, compiled), case.evaluate(batch))


def a_dozen_sizes_compile_at_most_twice(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    sizes = range(13, 1, -1)  # a first size that equals another dimension would be tied to it
    _assert_compiles_at_most_twice(case, [_repeated(case, inputs, rows) for rows in sizes])


def a_dozen_values_compile_at_most_twice(case: Case, device: torch.device, **first: float) -> None:
    """`first` gives the float options, which then shrink a little at each call."""
    inputs = case.inputs_on(device)
    options = [{name: x * (1 - at / 32) for name, x in first.items()} for at in range(12)]
    _assert_compiles_at_most_twice(case, [inputs | each for each in options])


def _assert_compiles_at_most_twice(case: Case, calls: Sequence[Inputs]) -> None:
    """And that the last call, which shouldn't have been traced, has the eager bits."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = _compiled(case, dynamic=True, backend=counter)
    with functorch_config.patch(donated_buffer=False):
        results = [case.evaluate(inputs, compiled) for inputs in calls]
    assert counter.frame_count <= 2, counter.frame_count
    assert_same_bits(results[-1], case.evaluate(calls[-1]))


def exporting_changes_nothing(case: Case, device: torch.device) -> None:
    """With any number of rows."""
    inputs = _repeated(case, case.inputs_on(device), 5)
    rows = {0: torch.export.Dim.DYNAMIC}
    shapes = {name: rows if name in case.batched else None for name in inputs}
    exported = torch.export.export(_Module(case), (inputs,), dynamic_shapes=(shapes,)).module()
    for batch in (inputs, _repeated(case, inputs, 3)):
        assert_same_bits(case.evaluate(batch, lambda **x: exported(x)), case.evaluate(batch))


def a_side_stream_is_respected(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    expected = case.evaluate(inputs)
    late = _mapped(inputs, torch.zeros_like)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would now read the zeros
        _copy_into(late, inputs)
        results = case.evaluate(late)
    torch.cuda.synchronize(device)
    assert_same_bits(results, expected)


def a_new_thread_works(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    expected = case.evaluate(inputs)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(case.evaluate, inputs).result(), expected)


def a_cuda_graph_replays_the_bits(case: Case, device: torch.device) -> None:
    """Capture also proves that neither direction waits for the GPU."""
    inputs = case.inputs_on(device)
    expected = case.evaluate(inputs)
    upstream, static = upstream_gradients(expected.outputs), _mapped(inputs, torch.zeros_like)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = tensors_of(case.run(**static))
        results = Results(outputs, case.gradients(static, outputs, upstream))
    _copy_into(static, inputs)
    for _ in range(3):
        graph.replay()
        assert_same_bits(results, expected)


def the_fast_path_has_the_bits(case: Case, device: torch.device) -> None:
    """A plan that was recorded on zeros must read the later call's tensors."""
    inputs = case.inputs_on(device)
    with torch.no_grad():
        expected = tensors_of(case.run(**inputs))
        fast_path.forget()
        for _ in range(2):
            case.run(**_mapped(inputs, torch.zeros_like))
        results = [tensors_of(case.run(**inputs)) for _ in range(2)]
    assert_same_bits(results, [expected, expected])


def a_third_call_skips_the_checks(case: Case, device: torch.device) -> None:
    """For a case that needs no copy, on CUDA."""
    with torch.no_grad(), use_backend("cuda"):
        expected = [case.run(**case.inputs_on(device)) for _ in range(2)]
        with mock.patch.object(Op, "__call__", side_effect=AssertionError("the full path ran")):
            assert_same_bits(case.run(**case.inputs_on(device)), expected[0])


def out_receives_the_result(case: Case, device: torch.device) -> None:
    """For a function that takes `out=`."""
    inputs = case.inputs_on(device)
    with torch.no_grad():
        expected = tensors_of(case.run(**inputs))[0]
        for view in (torch.clone, _at_odd_offset, _with_gaps, _transposed) * _repeats(device):
            out = view(_poisoned(expected, *expected.shape))
            version = out._version
            assert tensors_of(case.run(**inputs, out=out))[0] is out
            assert_same_bits(out, expected, label=view.__name__)
            assert out._version > version
        out = _poisoned(expected, *expected.shape)
        _compiled(case, backend="aot_eager")(**inputs, out=out)
        assert_same_bits(out, expected, label="compiled")


def a_bad_out_is_named(case: Case, device: torch.device) -> None:
    inputs = case.inputs_on(device)
    out = tensors_of(case.run(**inputs))[0].detach()
    _assert_raises(ValueError, "out= has no gradient", case.run, **inputs, out=out)
    name, first = next(iter(inputs.items()))
    memory = first.new_zeros(first.nbytes + out.nbytes, dtype=torch.uint8)
    inputs[name] = memory[: first.nbytes].view(first.dtype).view(first.shape).copy_(first.detach())
    overlapping = memory[: out.nbytes].view(out.dtype).view(out.shape)
    with torch.inference_mode():
        inference_only = out.clone()
    with torch.no_grad():
        for _ in range(_repeats(device)):  # the fast path must refuse them too
            case.run(**inputs, out=out)
        for kind, text, bad in (
            (ValueError, "out must have the result's shape", out[None]),
            (TypeError, "out must have dtype", out.double()),
            (ValueError, "out must be on", out.to("meta")),
            (ValueError, "out overlaps itself", out[:1].expand_as(out)),
            (ValueError, "out overlaps the memory", overlapping),
            (ValueError, "inference_mode", inference_only),
        ):
            _assert_raises(kind, text, case.run, **inputs, out=bad)
    assert_same_bits(inputs[name], first.detach())


# These need a case with batched and differentiable inputs.
ON_ANY_DEVICE = (
    views_match_their_copies,
    upstream_of_stride_zero_matches_dense,
    backward_repeats_and_leaves_inputs_alone,
    an_unused_output_acts_as_a_zero_gradient,
    zero_rows_give_empty_outputs_and_zero_gradients,
    second_order_gradients_raise,
    mixed_devices_and_float64_are_named,
    the_trace_shows_the_backend,
    autocast_changes_nothing,
    default_device_and_dtype_change_nothing,
    inference_mode_changes_nothing,
)
UNDER_COMPILERS = (
    compiling_changes_nothing,
    a_dozen_sizes_compile_at_most_twice,
    exporting_changes_nothing,
)
ON_A_GPU = (
    a_side_stream_is_respected,
    a_new_thread_works,
    a_cuda_graph_replays_the_bits,
    the_fast_path_has_the_bits,
)
WITH_OUT = (out_receives_the_result, a_bad_out_is_named)


class _Module(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.run = case.run

    def forward(self, inputs: Inputs) -> Any:
        result = self.run(**inputs)
        if isinstance(result, (Tensor, tuple)):  # torch 2.9 can't trace a union
            return result
        return tuple(getattr(result, field.name) for field in dataclasses.fields(result))


def _compiled(case: Case, **options: Any) -> Callable[..., Any]:
    torch.compiler.reset()
    module = torch.compile(_Module(case), fullgraph=True, **options)
    return lambda **inputs: module(inputs)


def _repeats(device: torch.device) -> int:
    """A third call reaches the fast path, which only a GPU has."""
    return 3 if device.type == "cuda" else 1


def _mapped(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return {
        name: change(x.detach()).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }


def _repeated(case: Case, inputs: Inputs, rows: int) -> Inputs:
    batched = {name: inputs[name] for name in case.batched}
    return inputs | _mapped(batched, lambda x: x[[at % len(x) for at in range(rows)]])


def _copy_into(targets: Inputs, sources: Inputs) -> None:
    for target, source in zip(tensors_of(targets), tensors_of(sources), strict=True):
        target.data.copy_(source.detach())


def _poisoned(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, torch.nan if like.is_floating_point() else 1)


def _at_odd_offset(tensor: Tensor) -> Tensor:
    return _poisoned(tensor, tensor.numel() + 2)[1:-1].view(tensor.shape).copy_(tensor)


def _with_gaps(tensor: Tensor) -> Tensor:
    """Sliced in every dimension, with rows that stay as aligned as they were."""
    gaps = [1] * (tensor.ndim - 1) + [8] * min(tensor.ndim, 1)
    room = _poisoned(tensor, *(size + gap for size, gap in zip(tensor.shape, gaps, strict=True)))
    return room[tuple(slice(gap, None) for gap in gaps)].copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _lazily_negated(tensor: Tensor) -> Tensor:
    """The same values, held as their negatives under torch's flag."""
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


def _assert_raises(
    kind: type[Exception], text: str, call: Callable[..., Any], /, **kwargs: Any
) -> None:
    try:
        call(**kwargs)
    except kind as error:
        if text not in str(error):
            raise AssertionError(f"the error doesn't mention {text!r}") from error
    else:
        raise AssertionError(f"no {kind.__name__} about {text!r}")
