"""Lays a call's sequences side by side, so that one step of the recurrence serves them all."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from samebits.linattn.calls import Call, sequence_count
from samebits.linattn.checks import offsets_fault


class Sequences:
    """Reads `cu_seqlens` back from the device. Malformed offsets leave every sequence empty."""

    def __init__(self, call: Call) -> None:
        self.count, self.tokens = sequence_count(call), call.q.shape[1]
        self.device, self.packed = call.q.device, call.cu_seqlens is not None
        self.lengths, self.padding = [self.tokens] * self.count, 0.0
        if call.cu_seqlens is not None:
            offsets = call.cu_seqlens.tolist()
            if offsets_fault(offsets, self.tokens):
                offsets, self.padding = [0] * len(offsets), torch.nan
            self.lengths = [stop - start for start, stop in pairwise(offsets)]
        self.longest = max(self.lengths, default=0)
        self.live = self.within(self.lengths)

    def within(self, counts: list[int]) -> Tensor:
        """`[N, max(counts)]`: whether a position is below its sequence's count."""
        positions = torch.arange(max(counts, default=0), device=self.device)
        return positions < self.offsets(counts).diff()[:, None]

    def offsets(self, counts: list[int]) -> Tensor:
        if self.packed:
            return torch.tensor([0, *accumulate(counts)], device=self.device)
        return torch.arange(self.count + 1, device=self.device) * max(counts, default=0)

    def spread(self, tokens: Tensor) -> Tensor:
        """From a call's layout to `[N, longest, ...]`."""
        if not self.packed:
            return tokens
        spread = tokens.new_zeros(self.count, self.longest, *tokens.shape[2:])
        spread[self.live] = tokens[0, : sum(self.lengths)]
        return spread

    def collect(self, spread: Tensor) -> Tensor:
        if not self.packed:
            return spread
        tokens = spread.new_full((1, self.tokens, *spread.shape[2:]), self.padding)
        tokens[0, : sum(self.lengths)] = spread[self.live]
        return tokens

    def choose(self, at: int, new: Tensor, old: Tensor) -> Tensor:
        """New states for the sequences that have a token at this position."""
        return new.where(self.live[:, at, None, None, None], old) if self.packed else new
