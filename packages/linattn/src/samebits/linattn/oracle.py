"""The recurrence in plain PyTorch, for float64 and autograd. It shares no code with a backend."""

from itertools import pairwise

import torch
from torch import Tensor


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    b: Tensor | None = None,
    w: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Any of the three rules, on `[B, T, ...]` inputs: the output and the final state."""
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    g = g if g.ndim == 4 else g[..., None]
    if use_gate_in_kernel:
        g = gate(g, A_log, dt_bias, lower_bound)
    if beta is not None:
        if use_beta_sigmoid_in_kernel:
            beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
        b = w = beta[..., None]
    assert b is not None
    assert w is not None

    spans = [(0, q.shape[1])] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    if initial_state is None:
        initial_state = q.new_zeros(len(q) * len(spans), *v.shape[2:], k.shape[3])
    tokens = list(zip(*(x.unbind(1) for x in (q, k, b * k, w * v, g.exp())), strict=True))
    outputs, finals = [v.new_zeros(len(v), *v.shape[2:])] * len(tokens), []
    for (start, stop), state in zip(spans, initial_state.split(len(q)), strict=True):
        for at in range(start, stop):
            query, key, eraser, value, decay = tokens[at]
            state = state * decay[..., None, :]
            update = value[..., None] - state @ eraser[..., None]
            state = state + update * key[..., None, :]
            outputs[at] = (state @ query[..., None]).squeeze(-1)
        finals.append(state)
    return torch.stack(outputs, 1), torch.cat(finals) if output_final_state else None


def gate(
    a: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """The fused gate of `[B, T, HV, 1 or K]`."""
    rate = 1.0 if A_log is None else A_log.exp()[:, None]
    a = a if dt_bias is None else a + dt_bias.reshape(a.shape[2:])
    if lower_bound is None:
        return -rate * torch.logaddexp(a, torch.zeros_like(a))
    return lower_bound * (rate * a).sigmoid()
