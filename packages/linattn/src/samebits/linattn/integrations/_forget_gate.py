"""Kimi Linear's forget gate, whose last steps the rule's kernel takes over."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from samebits.core.patching import Stub, isolated, stand_in


def forget_gate_terms(gate: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The projection, A_log and dt_bias. FSDP frees the parameters themselves after this call."""
    return gate.f_b_proj(gate.f_a_proj(x)), gate.A_log.clone(), gate.dt_bias.clone()


def is_softplus_gate(gate: Any, heads: int, dim: int) -> bool:
    """Whether it computes `-exp(A_log) * softplus(projection + dt_bias)`.

    Core's `computes` can't tell: on its largest inputs, transformers' gate has NaN gradients.
    """
    with isolated():
        torch.default_generator.manual_seed(0)
        sizes = torch.linspace(0.1, 12, 64)[:, None]  # enough to show a clamp, and no overflow
        x, low_rank, projected = (torch.randn(1, 64, n) * sizes for n in (8, 8, heads * dim))
        A_log, dt_bias = torch.randn(1, 1, heads, 1), torch.randn(heads * dim)
        leaves = [each.requires_grad_() for each in (projected, A_log, dt_bias)]
        stubs = {"f_a_proj": Stub(low_rank), "f_b_proj": Stub(projected)}
        twin = stand_in(gate, stubs | {"A_log": A_log, "dt_bias": dt_bias}, training=True)

        def observed(g: Tensor) -> list[Tensor]:
            return [g, *torch.autograd.grad(g.sum(), leaves)]

        ours = observed(-A_log.exp() * softplus(projected + dt_bias).unflatten(-1, (heads, dim)))
        try:
            theirs = observed(type(gate).forward(twin, x))
            given = [stub.arguments for stub in stubs.values()]
            torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(given, [[x], [low_rank]])
        except Exception:  # whatever it is, it isn't this function
            return False
        return True
