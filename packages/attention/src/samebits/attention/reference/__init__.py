"""The reference: the README's arithmetic in PyTorch, and with the same bits in csrc/cpu."""

import math

import torch
from torch import Tensor

from samebits.attention.calls import Attended, Attention, AttentionGrad, Grads
from samebits.attention.reference import backward, compiled, forward
from samebits.attention.reference.sequences import sequences_of
from samebits.attention.reference.tiles import sink_logits, weight
from samebits.core.numerics.reference import pairwise_sum, tree_sum


def attention(call: Attention, out: Attended) -> None:
    out.result.zero_()
    out.lse.fill_(math.inf)
    if call.q.numel() == 0:
        return
    sequences = sequences_of(call)
    if compiled.serves(call):
        compiled.attend(call, sequences, out)
        return
    for sequence in sequences:
        forward.attend(call, sequence, out)


def attention_backward(call: AttentionGrad, out: Grads) -> None:
    for grad in out:
        if grad is not None:
            grad.zero_()
    if call.q.numel() == 0:
        return
    delta = tree_sum(call.upstream.float() * call.result.float()).mT.contiguous()
    if out.grad_sinks is not None:
        out.grad_sinks.copy_(_sink_gradient(call, delta))
    # A query whose result or upstream gradient isn't finite gives NaN to the keys that it sees.
    call = call._replace(lse=call.lse.where(delta.isfinite(), math.nan).contiguous())
    sequences = sequences_of(call)
    if compiled.serves(call):
        compiled.differentiate(call, sequences, delta, out)
        return
    for sequence in sequences:
        backward.differentiate(call, sequence, delta, out)


def _sink_gradient(call: AttentionGrad, delta: Tensor) -> Tensor:
    shares = weight(sink_logits(call)[:, None] - call.lse)
    terms = torch.where(call.lse == math.inf, 0, shares.double() * -delta)
    return pairwise_sum(terms.transpose(0, 1).flatten(1))
