"""The one path from a public function to a backend, for eager mode, autograd and compilers.

An operator describes a call and its outputs as two NamedTuples. Core allocates the outputs and a
backend fills them, so backends know nothing of autograd and tracers get the real shapes for free.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Concatenate, Generic, Literal, TypeVar, get_type_hints

import torch
from torch import Tensor

from samebits.core import fast_path, library, outputs, recording, settings
from samebits.core.dispatch import Choice, Operator
from samebits.core.no_gradient import refusing_backward
from samebits.core.settings import TraceRecord, requested_backend

Call = TypeVar("Call", bound=tuple[Any, ...])
Out = TypeVar("Out", bound=tuple[Any, ...])
Given = tuple[Tensor, ...]
Traces = tuple[list[TraceRecord], ...]

REFERENCE_DEVICES: tuple[str, ...] = ("cpu", "cuda")


@dataclass(frozen=True)
class Step(Generic[Call, Out]):
    """A function `name(call, out)` that every backend has.

    The annotations of `allocate(call) -> out` give the two types. A call's first field is a tensor
    or a device, and says where it runs. An output may be None. To serve `out=`, `allocate` takes
    `*given` too: contiguous tensors to use as its first outputs.

    On CUDA, a plan may stand in for `allocate` and the function: see fast_path.py.
    """

    name: str
    allocate: Callable[Concatenate[Call, ...], Out]
    # Checks that read tensors' values go here, where they also run in a compiled program.
    check_values: Callable[[Call], None] | None = None
    mutates: tuple[str, ...] = ()  # fields of the call that it writes; such a step has no Gradient


@dataclass(frozen=True)
class Backward(Generic[Call, Out]):
    """What a gradient rule is given."""

    call: Call  # tensors that weren't saved are None
    out: Out  # likewise
    grads: Out  # None for an output that the loss doesn't use; torch.compile passes zeros
    needs: frozenset[str]  # the call's fields that need a gradient
    run: Callable[[Any], Any]  # runs the gradient's step on the forward's backend
    may_overwrite: bool  # False under tracers and create_graph


@dataclass(frozen=True)
class Gradient(Generic[Call, Out]):
    step: Step[Any, Any]
    rule: Callable[[Backward[Call, Out]], dict[str, Tensor | None]]  # by the call's field names
    saves: tuple[str, ...]  # tensor fields of the call or its outputs
    constants: tuple[str, ...] = ()  # outputs that have no gradient
    # Pairs (a field of `saves`, an input). The first is None unless the second needs a gradient.
    saves_only_for: tuple[tuple[str, str], ...] = ()


class Op(Generic[Call, Out]):
    """Runs a step. `name` is the public function's, as traces and `torch.ops.samebits` show it."""

    def __init__(
        self,
        operator: Operator,
        name: str,
        step: Step[Call, Out],
        gradient: Gradient[Call, Out] | None = None,
        direction: Literal["forward", "backward"] = "forward",
    ) -> None:
        self.operator, self.name, self.step, self.gradient = operator, name, step, gradient
        self.direction = direction
        self.call_type, *_, self.out_type = get_type_hints(step.allocate).values()
        self._tensor_positions = library.positions_of(Tensor, self.call_type)
        self._saving = _Saving(self.call_type, self.out_type, gradient) if gradient else None
        self._backward = Op(operator, name, gradient.step, None, "backward") if gradient else None
        self._registered = library.register(
            name if direction == "forward" else f"{name}_backward",
            self.call_type,
            self.out_type,
            run=lambda call, named: self._execute(call, self._choose(call, named), ()),
            allocate=step.allocate,
            mutates=step.mutates,
            autograd=(self._save_traced, self._differentiate) if gradient else None,
        )

    def __call__(self, call: Call, backend: str | None = None, out: Given = ()) -> Out:
        """`out` is the caller's memory for the first outputs. It has passed `check_out`."""
        named = requested_backend(backend)
        return self._into(out, call, named) if out else self._route(call, named)

    def _into(self, given: Given, call: Call, named: str | None) -> Out:
        inputs = dict(zip(self.call_type._fields, call, strict=True))
        outputs.check_writable(given, inputs)
        if outputs.kernels_can_write(given, inputs):
            out = self._route(call, named, given=given)
            torch.autograd.graph.increment_version(given)
            if recorder := recording.current():
                recorder.written += given
        else:
            out = self._route(call, named)
            for target, result in zip(given, out[: len(given)], strict=True):
                target.copy_(result.view(target.shape))
        return self.out_type(*given, *out[len(given) :])

    def _route(
        self,
        call: Call,
        named: str | None,
        choice: Choice | None = None,
        traces: Traces = (),
        given: Given = (),
    ) -> Out:
        """Takes the cheapest path that serves the call: torch's dispatcher costs about 50 us."""
        if library.tracing() or getattr(call[0], "is_meta", False):
            return self._through_library(call, named)
        needs_grad = False
        for position in self._tensor_positions:
            tensor = call[position]
            if tensor is not None:
                if type(tensor) not in library.PLAIN_TENSORS:
                    return self._through_library(call, named)
                if tensor.is_neg():  # as `z.conj().imag` is: its memory has the other sign
                    fields = (*call[:position], tensor.resolve_neg(), *call[position + 1 :])
                    call = self.call_type._make(fields)
                needs_grad = needs_grad or tensor.requires_grad
        choice = choice or self._choose(call, named)
        if (needs_grad and torch.is_grad_enabled()) or library.in_forward_mode():
            return self.out_type._make(_Eager.apply(*call, (self, choice, traces)))
        return self._execute(call, choice, traces, given, planned=self.direction == "backward")

    def _through_library(self, call: Call, named: str | None) -> Out:
        if library.in_forward_mode():  # torch.func would take the tangent for zero
            raise NotImplementedError(f"samebits' {self.name} has no forward-mode gradient (jvp)")
        if self.step.mutates and torch.is_grad_enabled() and torch.compiler.is_compiling():
            inputs = [x for x in call if isinstance(x, Tensor) and x.requires_grad]
            if inputs:
                with torch.no_grad():
                    results = self._through_library(call, named)
                return self.out_type(
                    *[x if x is None else refusing_backward(self.name, x, inputs) for x in results]
                )
        out = self._registered(*call, named)
        return self.out_type(*out) if isinstance(out, tuple) else self.out_type(out)

    def _choose(self, call: Call, named: str | None) -> Choice:
        first = call[0]
        device = first if type(first) is torch.device else first.device
        return self.operator.choose(call, device, named)

    def _execute(
        self, call: Call, choice: Choice, traces: Traces, given: Given = (), planned: bool = False
    ) -> Out:
        """`planned` is for the steps that autograd runs, which no function's plan can cover."""
        if self.step.check_values is not None:
            self.step.check_values(call)
        if planned and choice.backend == "cuda":
            out = fast_path.run_step(self._fill, call, choice)
        else:
            out = self._fill(call, choice, given)
        if traces or settings.traces.values:
            self.record(choice, traces + settings.traces.values)
        if recorder := recording.current():
            recorder.steps.append((self, choice))
        return out

    def _fill(self, call: Call, choice: Choice, given: Given = ()) -> Out:
        out = self.step.allocate(call, *given)
        fill, device = getattr(choice.module, self.step.name), choice.device
        if choice.backend == "reference":
            _fill_by_reference(fill, call, out, device, self.step.mutates)
        elif device.index is None or device.index == torch._C._cuda_getDevice():
            fill(call, out)
        else:
            with torch.cuda.device(device):
                fill(call, out)
        return out

    def record(self, choice: Choice, traces: Traces) -> None:
        where = (choice.backend, str(choice.device), choice.reason)
        record = TraceRecord(self.operator.name, self.name, self.direction, *where)
        for records in {id(records): records for records in traces}.values():
            records.append(record)

    def _save(self, ctx: Any, call: Call, out: Out, *origin: Any) -> None:
        """`origin` is what `_route` needs to take backward where the forward went."""
        if self._saving is not None:
            self._saving.save(ctx, call, out)
            ctx.origin = origin

    def _save_traced(self, ctx: Any, call: Call, out: Out, named: str | None) -> None:
        self._save(ctx, call, out, named, None, settings.traces.values)

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if self.gradient is None or self._backward is None or self._saving is None:
            what = "second-order gradients" if self.direction == "backward" else "gradient"
            raise RuntimeError(f"samebits' {self.name} has no {what}")
        names = self.call_type._fields
        result: dict[str, Tensor | None] = {}
        if any(grad is not None for grad in grads):
            call, out = self._saving.restore(ctx)
            named, choice, traces = ctx.origin
            needs = frozenset(compress(names, ctx.needs_input_grad))
            run = partial(self._backward._route, named=named, choice=choice, traces=traces)
            may_overwrite = not (choice is None or torch.is_grad_enabled() or library.tracing())
            backward = Backward(call, out, self.out_type._make(grads), needs, run, may_overwrite)
            result = self.gradient.rule(backward)
        return (*map(result.get, names), None)


def is_watched() -> bool:
    """Whether a tracer, forward mode, `trace` or `strict` is active. linattn 0.1.0 asks."""
    return (
        library.tracing()
        or library.in_forward_mode()
        or bool(settings.traces.values or settings.strict_blocks.values)
    )


class _Saving:
    """Keeps a call's options and saved tensors for backward. Names become positions once, here."""

    def __init__(self, call_type: Any, out_type: Any, gradient: Gradient[Any, Any]) -> None:
        self.call_type, self.out_type = call_type, out_type
        tensors = library.positions_of(Tensor, call_type)
        options = [name for at, name in enumerate(call_type._fields) if at not in tensors]
        # Positions in `(*call, *out)`.
        field = {name: at for at, name in enumerate(call_type._fields + out_type._fields)}
        self.options = [field[name] for name in options]
        self.saves = [field[name] for name in gradient.saves]
        self.constants = [field[name] for name in gradient.constants]
        self.saves_only_for = [
            (field[saved], call_type._fields.index(needed_by))
            for saved, needed_by in gradient.saves_only_for
        ]
        # Positions in `(*options, *saved tensors, None)`.
        kept = {name: at for at, name in enumerate((*options, *gradient.saves))}
        self.of_call = [kept.get(name, -1) for name in call_type._fields]
        self.of_out = [kept.get(name, -1) for name in out_type._fields]

    def save(self, ctx: Any, call: Any, out: Any) -> None:
        fields = [*call, *out]
        ctx.set_materialize_grads(False)
        if constants := [fields[at] for at in self.constants if fields[at] is not None]:
            ctx.mark_non_differentiable(*constants)
        for saved, needed_by in self.saves_only_for:
            if not ctx.needs_input_grad[needed_by]:
                fields[saved] = None
        ctx.save_for_backward(*[fields[at] for at in self.saves])
        ctx.options = [fields[at] for at in self.options]

    def restore(self, ctx: Any) -> tuple[Any, Any]:
        kept = (*ctx.options, *ctx.saved_tensors, None)
        return (
            self.call_type._make([kept[at] for at in self.of_call]),
            self.out_type._make([kept[at] for at in self.of_out]),
        )


class _Eager(torch.autograd.Function):
    """Old style on purpose: a separate `setup_context` binds the signature on every call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        op, choice, traces = arguments[-1]
        call = op.call_type._make(arguments[:-1])
        out = op._execute(call, choice, traces, planned=True)
        op._save(ctx, call, out, choice.backend, choice, settings.traces.values)
        ctx.op = op
        return tuple(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.op._differentiate(ctx, *grads)


def _fill_by_reference(
    fill: Callable[..., None], call: Any, out: Any, device: torch.device, mutates: tuple[str, ...]
) -> None:
    if device.type in REFERENCE_DEVICES:
        no_modes = torch._C.DisableTorchFunction()  # a caller's could change the arithmetic
        with torch.no_grad(), torch.autocast(device.type, enabled=False), no_modes:
            fill(call, out)
        return
    # Other accelerators may lack float64 or correct rounding, so their host does the arithmetic.
    host = torch.device("cpu")
    host_call, host_out = _moved(call, host), _moved(out, host)
    _fill_by_reference(fill, host_call, host_out, host, mutates)
    written = [(getattr(call, name), getattr(host_call, name)) for name in mutates]
    for target, source in (*zip(out, host_out, strict=True), *written):
        if target is not None:
            target.detach().copy_(source)


def _moved(fields: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        return value.to(device) if isinstance(value, Tensor) else value

    return fields._make(map(move, fields))
