"""The contract in PyTorch, for any device: each product and each sum is rounded to float32."""

import torch
from torch import Tensor

from samebits.core.numerics import f32
from samebits.logprob import reference
from samebits.logprob.linear.calls import Logits, Project
from samebits.logprob.linear.unfused import Unfused


def project(call: Project, out: Logits) -> None:
    multiply(call.hidden, call.weight.T, out.logits)
    if call.bias is not None:
        out.logits.add_(call.bias)
    out.logits.mul_(f32(call.logit_scale))


def multiply(a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
    """One step of k at a time, since a library's product picks its order by shape."""
    room = 2**17 if out.is_cpu else 2**26  # elements: a CPU's cache; enough to hide launches
    width = max(room // max(len(out), 1), 64)
    for start in range(0, out.shape[1], width):
        target, right = out[:, start : start + width], b[:, start : start + width]
        total = torch.zeros_like(target, dtype=torch.float32, memory_format=torch.contiguous_format)
        if resume:
            total.copy_(target)
        depth = max(room // max(total.numel(), 1), 1)
        for k in range(0, len(b), depth):
            columns, rows = a.T[k : k + depth].float(), right[k : k + depth].float()
            for product in columns.contiguous()[:, :, None] * rows.contiguous()[:, None, :]:
                total += product
        target.copy_(total)


_STEPS = Unfused(project, multiply, reference)
summarize, merge = _STEPS.summarize, _STEPS.merge
project_backward, score_backward = _STEPS.project_backward, _STEPS.score_backward
