"""Checks the public functions' arguments, and brings them into the form that backends take."""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.core.arguments import (
    FLOATS,
    check_flag,
    check_integer,
    check_number,
    check_plain_tensor,
    check_same_dtype,
    check_same_shape,
    check_shape,
)
from samebits.core.arguments import INDICES as INDICES
from samebits.core.layout import contiguous
from samebits.core.offsets import broken_rule, check_offset_values, check_offsets
from samebits.linattn.calls import Append, Attend, slot_count
from samebits.linattn.contract import CHUNK, PADDING_SLOT
from samebits.linattn.reruns import check_first_run

DTYPES = (*FLOATS, torch.float64)
_LARGEST = torch.finfo(torch.float32).max

Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]  # q, k, v, g, b and w


def checked_call(
    rule: str,
    tokens: Tokens,
    *,
    cu_seqlens: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    checkpoint_every: int | None,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    save_states: bool,
    validate: bool,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> Attend:
    q, k, v, g, b, w = tokens
    check_plain_tensor("q", q, DTYPES)
    keys = (*q.shape,)  # slicing a torch.Size is slow enough to show in decode
    sequences = _checked_sequences(keys, cu_seqlens, q)
    values = _checked_values(keys, q, k, v)
    per_head, key_dim = values[:-1], keys[-1]
    per_key = (*per_head, key_dim)
    gates = per_head if rule == "gdn" else per_key
    check_floats("g", g, gates, q)
    if rule == "gdn2":
        check_floats("b", b, per_key, q)
        check_floats("w", w, values, q)
    else:
        check_floats("beta", b, per_head, q)
    beta_sigmoid = check_flag("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel)
    if check_flag("allow_neg_eigval", allow_neg_eigval) and not beta_sigmoid:
        raise ValueError("allow_neg_eigval doubles a sigmoid: it needs use_beta_sigmoid_in_kernel")
    if initial_state is not None:
        check_floats("initial_state", initial_state, (sequences, *values[-2:], key_dim), q)
    fused_gate = check_flag("use_gate_in_kernel", use_gate_in_kernel)
    gate = _checked_gate(fused_gate, A_log, dt_bias, lower_bound)
    if A_log is not None:
        check_floats("A_log", A_log, per_head[-1:], q)
    if dt_bias is not None:
        shape = gates[len(keys) - 2 :]
        flat = isinstance(dt_bias, Tensor) and dt_bias.ndim == 1
        check_floats("dt_bias", dt_bias, (math.prod(shape),) if flat else shape, q)
    if len(keys) == 3:
        q, k, v, g, b, w = q[None], k[None], v[None], g[None], b[None], w if w is None else w[None]
    return Attend(
        q,
        k,
        v,
        g,
        b,
        w,
        contiguous(cu_seqlens),
        contiguous(A_log),
        contiguous(dt_bias),
        int(key_dim) ** -0.5
        if scale is None
        else check_number("scale", scale, -_LARGEST, _LARGEST),
        check_flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        gate,
        0.0 if lower_bound is None else check_number("lower_bound", lower_bound, -_LARGEST, 0.0),
        (2.0 if allow_neg_eigval else 1.0) if beta_sigmoid else 0.0,
        contiguous(initial_state),
        check_flag("output_final_state", output_final_state),
        _checked_interval(checkpoint_every),
        check_flag("save_states", save_states) and torch.is_grad_enabled(),
        check_flag("validate", validate),
    )


def check_floats(name: str, value: Any, shape: tuple[int, ...], like: Tensor) -> None:
    """Any float type will do, but float64 only beside float64."""
    check_plain_tensor(name, value, DTYPES if like.dtype is torch.float64 else FLOATS, like.device)
    if value.shape != shape:
        note = " (states are V-major: [N, HV, V, K])" if "state" in name else ""
        check_shape(name, value, shape, note)


def check_values(call: Attend | Append) -> None:
    """Runs in compiled programs too. A GPU's tensors are read only on request, as that waits."""
    tokens = call.q.shape[1]
    if tokens and isinstance(call, Append):
        check_first_run(call.lengths)
    if not (call.validate or call.q.is_cpu):
        return
    if call.cu_seqlens is not None:
        check_offset_values("cu_seqlens", call.cu_seqlens.tolist(), tokens, from_zero=True)
    if isinstance(call, Append) and call.slots is not None:
        check_slot_values("slots", call.slots.tolist(), slot_count(call), distinct=tokens > 0)


def offsets_fault(offsets: list[int], tokens: int) -> str | None:
    return broken_rule(offsets, tokens, from_zero=True)


def check_slot_values(name: str, slots: list[int], count: int, *, distinct: bool) -> None:
    seen = set()
    for slot in slots:
        if not PADDING_SLOT <= slot < count:
            raise ValueError(f"{name} must be in [0, {count}), or -1 for padding, got {slot}")
        if distinct and slot in seen and slot != PADDING_SLOT:
            raise ValueError(f"{name} must be distinct, got {slot} twice")
        seen.add(slot)


def _checked_sequences(keys: tuple[int, ...], cu_seqlens: Tensor | None, q: Tensor) -> int:
    """Returns their number. `keys` is q's shape."""
    if len(keys) not in ((4,) if cu_seqlens is None else (3, 4)) or 0 in keys[-2:]:
        raise ValueError(
            "q must be [B, T, H, K], or [T, H, K] with cu_seqlens, with H and K at least 1; "
            f"got {list(keys)}"
        )
    if cu_seqlens is None:
        return keys[0]
    check_offsets("cu_seqlens", cu_seqlens, q.device)
    if len(keys) == 4 and keys[0] != 1:
        raise ValueError(f"with cu_seqlens, q must be [1, T, H, K], got {list(keys)}")
    return cu_seqlens.shape[0] - 1


def _checked_values(keys: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    """Checks k and v, and returns v's shape."""
    device = q.device
    for name, value in (("k", k), ("v", v)):
        check_plain_tensor(name, value, DTYPES, device)
        check_same_dtype(name, value, "q", q)
    check_same_shape("k", k, "q", q)
    values = (*v.shape,)
    if values[:-2] != keys[:-2] or 0 in values[-2:] or values[-2] % keys[-2]:
        raise ValueError(
            f"v must be {list(keys[:-2])} + [HV, V], with HV a positive multiple of q's "
            f"{keys[-2]} heads and V at least 1; got {list(values)}"
        )
    return values


def _checked_gate(
    fused: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> str:
    if fused:
        return "softplus" if lower_bound is None else "sigmoid"
    for name, value in (("A_log", A_log), ("dt_bias", dt_bias), ("lower_bound", lower_bound)):
        if value is not None:
            raise ValueError(f"{name} belongs to the fused gate: it needs use_gate_in_kernel")
    return "log"


def _checked_interval(every: int | None) -> int:
    if every is None:
        return 0
    every = check_integer("checkpoint_every", every, CHUNK, 2**62)
    if every % CHUNK:
        raise ValueError(f"checkpoint_every must be a multiple of {CHUNK}, got {every}")
    return every
