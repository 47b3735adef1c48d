"""The public functions and their gradient."""

from typing import Literal

from torch import Tensor

from samebits.adaln import checks
from samebits.adaln.calls import (
    Modulate,
    Modulated,
    ModulateGrad,
    allocate_gradients,
    allocate_modulated,
)
from samebits.adaln.contract import ADALN
from samebits.adaln.tables import arranged, sublayer_of
from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step

Norm = Literal["layer", "rms"]
Rounding = Literal["once", "eager"]
GradOrder = Literal["tiled", "sequential"]


@fast_path
def adaln(
    x: Tensor,
    modulation: Tensor,
    index: Tensor | None = None,
    *,
    sublayer: int | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    grad_order: GradOrder = "tiled",
    validate: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """A diffusion transformer's adaptive LayerNorm, from one tensor of shift, scale and gate.

    Use `modulate` where those are separate tensors.

    Args:
        x: `[B, S, H]` in float32, bfloat16 or float16.
        modulation: shift, scale and gate, in that order. Qwen-Image's is `[B, 3H]`, or `[2B, 3H]`
            with an index, and its gate is copied. Others are `[B, 3, H]`, `[B, T, 3H]` or
            `[B, T, 3, H]`, whose rows are chosen as in `modulate`, and whose gate is a
            `[B, T, H]` view.
        index: `[B, S]`, `[1, S]` or `[S]`. With `[2B, 3H]` it is 0 or 1, sample b reads row
            `index * B + b`, and the gate comes back `[B, S, H]` in place of `[B, 1, H]`.
        sublayer: which three to read where there are more, as in Wan's `[B, T, 6, H]`.
        eps: added to the variance.
        rounding: "once", or "eager" to round to x's type wherever eager PyTorch would.
        grad_order: how the tokens' terms of the modulation's gradient are added. "sequential" takes
            them one at a time; "tiled" is faster.
        validate: on a GPU, wait and raise for a bad index; else its token's results are NaN.
        backend: "cuda", "triton" or "reference". None takes the fastest.

    Returns:
        `(y, gate)`. y is `layer_norm(x) * (1 + scale) + shift`, in x's shape and dtype. The gate is
            for the residual update that follows.
    """
    checks.check_tokens("x", x)
    index = checks.checked_index(index, x)
    modulation = sublayer_of(modulation, x, sublayer)
    options = checks.checked_options("layer", eps, rounding, grad_order, validate)
    if modulation.ndim == 4:
        shift, scale, gate = modulation.unbind(2)
        rows = arranged(x, index, {"scale": scale, "shift": shift}, within="modulation's ")
        call = rows.call(x, None, None, index, options)
        return rows.joined(_modulate(call, backend).y, x), gate
    checks.check_modulation(modulation, x, index)
    call = Modulate(x, None, modulation, None, None, None, None, index, "sample", *options)
    out = _adaln(call, backend)
    return _present(out.y), _present(out.gate_copy)


@fast_path
def modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    index: Tensor | None = None,
    *,
    norm: Norm = "layer",
    weight: Tensor | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    grad_order: GradOrder = "tiled",
    validate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Normalises x, then scales and shifts it by rows that depend on the sample or the token.

    The result is `norm(x) * weight * (1 + scale[row]) + shift[row]`, in x's shape and dtype. The
    options not listed here are those of `adaln`.

    Args:
        x: `[B, S, H]`. It and each other tensor may be float32, bfloat16 or float16.
        scale, shift: one row for each sample (`[B, H]`), for all (`[1, H]` or `[1, 1, H]`), or
            for each of T equal runs of a sample's tokens (`[B, T, H]`), such as its frames or its
            tokens. With an index, `[R, H]`, or `[B, R, H]` where each sample has its own.
        index: each token's row, `[B, S]`, `[1, S]` or `[S]`.
        norm: "layer" or "rms".
        weight: the norm's, `[H]`.
    """
    checks.check_tokens("x", x)
    index = checks.checked_index(index, x)
    tables = {"scale": scale} if shift is None else {"scale": scale, "shift": shift}
    rows = arranged(x, index, tables)
    checks.check_norm(norm, weight, x)
    options = checks.checked_options(norm, eps, rounding, grad_order, validate)
    call = rows.call(x, None, weight, index, options)
    return rows.joined(_modulate(call, backend).y, x)


@fast_path
def gated_residual(
    residual: Tensor,
    branch: Tensor,
    gate: Tensor,
    index: Tensor | None = None,
    *,
    rounding: Rounding = "once",
    grad_order: GradOrder = "tiled",
    validate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Adds a gated branch to the residual stream: `residual + gate[row] * branch`.

    The result has the residual's shape and dtype. The options are those of `adaln`.

    Args:
        residual, branch: `[B, S, H]`, each in float32, bfloat16 or float16.
        gate: in any of the shapes of `modulate`'s scale.
        index: each token's row of the gate, as in `modulate`.
    """
    checks.check_tokens("residual", residual)
    checks.check_branch(branch, residual)
    index = checks.checked_index(index, residual)
    rows = arranged(residual, index, {"gate": gate})
    options = checks.checked_options(None, None, rounding, grad_order, validate)
    call = rows.call(residual, branch, None, index, options)
    return rows.joined(_gated_residual(call, backend).updated, residual)


@fast_path
def gated_residual_modulate(
    residual: Tensor,
    branch: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    index: Tensor | None = None,
    *,
    norm: Norm = "layer",
    weight: Tensor | None = None,
    eps: float = 1e-6,
    rounding: Rounding = "once",
    grad_order: GradOrder = "tiled",
    validate: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated_residual` and then `modulate`, in one pass and with the arguments of both.

    Both results and all gradients have the bits of the two calls. The gate, scale and shift must
    have the same rows.

    Returns:
        `(x, y)`, where `x = gated_residual(residual, branch, gate)` and
            `y = modulate(x, scale, shift)`.
    """
    checks.check_tokens("residual", residual)
    checks.check_branch(branch, residual)
    index = checks.checked_index(index, residual)
    tables = {"gate": gate, "scale": scale} | ({} if shift is None else {"shift": shift})
    rows = arranged(residual, index, tables)
    checks.check_norm(norm, weight, residual)
    options = checks.checked_options(norm, eps, rounding, grad_order, validate)
    call = rows.call(residual, branch, weight, index, options)
    out = _gated_residual_modulate(call, backend)
    return rows.joined(out.updated, residual), rows.joined(out.y, residual)


def _present(output: Tensor | None) -> Tensor:
    assert output is not None
    return output


def _gradients(backward: Backward[Modulate, Modulated]) -> dict[str, Tensor | None]:
    call, out, grads, needs = backward.call, backward.out, backward.grads, backward.needs
    x = call.x if call.branch is None else out.updated
    if grads.y is None:
        x, call = None, call._replace(shift=None, scale=None, weight=None)
    inputs = needs & {"x", "branch"}
    result = backward.run(
        ModulateGrad(
            out.state,
            x,
            call.branch,
            call.modulation,
            call.shift,
            call.scale,
            call.gate,
            call.weight,
            grads.y,
            grads.updated,
            grads.gate_copy,
            call.rows_by,
            call.norm,
            call.grad_order,
            indexed=call.indices is not None,
            needs_inputs=bool(inputs),
            needs_tables=needs != inputs,
        )
    )
    return result._asdict()


def _op(name: str, *saves: str) -> Op[Modulate, Modulated]:
    step = Step("modulate_backward", allocate_gradients)
    gradient = Gradient(step, _gradients, saves=(*saves, "indices", "state"), constants=("state",))
    return Op(ADALN, name, Step("modulate", allocate_modulated, checks.check_values), gradient)


_NORM, _RESIDUAL = ("shift", "scale", "weight"), ("branch", "gate")
_adaln = _op("adaln", "x", "modulation")
_modulate = _op("modulate", "x", *_NORM)
_gated_residual = _op("gated_residual", *_RESIDUAL)
_gated_residual_modulate = _op("gated_residual_modulate", "updated", *_RESIDUAL, *_NORM)
