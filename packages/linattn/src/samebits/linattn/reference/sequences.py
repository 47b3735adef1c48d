"""Orders a call's tokens by position, so that one step of the recurrence serves all sequences.

This is the layout of torch's `PackedSequence`: the longest sequence comes first, so those that have
a token at some position are always the first few, and a step does no work for the rest.
"""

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
        offsets = [0]
        if call.cu_seqlens is not None:
            offsets = call.cu_seqlens.tolist()
            if offsets_fault(offsets, self.tokens):
                offsets, self.padding = [0] * len(offsets), torch.nan
            self.lengths = [stop - start for start, stop in pairwise(offsets)]
        self.longest = max(self.lengths, default=0)

        order = sorted(range(self.count), key=lambda index: -self.lengths[index])
        # How many sequences have a token at each position, and none at the one after the last.
        self.batch_sizes: list[int] = []
        for size in range(self.count, 0, -1):
            self.batch_sizes += [size] * (self.lengths[order[size - 1]] - len(self.batch_sizes))
        self.batch_sizes.append(0)
        self._starts = [0, *accumulate(self.batch_sizes)]
        if self.packed:
            sizes = enumerate(self.batch_sizes)
            sources = [offsets[index] + at for at, size in sizes for index in order[:size]]
            self.order, self._sources = self._tensor(order), self._tensor(sources)
        else:  # nothing comes from the host, so a CUDA graph can capture the call
            self.order = torch.arange(self.count, device=self.device)

    def rows(self, at: int) -> slice:
        """Where the tokens at this position lie, in a tensor from `by_position`."""
        return slice(self._starts[at], self._starts[at + 1])

    def offsets(self, counts: list[int]) -> Tensor:
        if self.packed:
            return self._tensor([0, *accumulate(counts)])
        return torch.arange(self.count + 1, device=self.device) * max(counts, default=0)

    def by_position(self, tokens: Tensor) -> Tensor:
        """From a call's layout to `[tokens, ...]`, without the padding."""
        return tokens[0, self._sources] if self.packed else tokens.transpose(0, 1).flatten(0, 1)

    def by_sequence(self, rows: Tensor) -> Tensor:
        """Back to the call's layout."""
        if not self.packed:
            return rows.unflatten(0, (self.tokens, self.count)).transpose(0, 1)
        tokens = rows.new_full((1, self.tokens, *rows.shape[1:]), self.padding)
        tokens[0, self._sources] = rows
        return tokens

    def owners(self) -> Tensor:
        """The sequence of each token from `by_position`."""
        return torch.cat([self.order[:size] for size in self.batch_sizes])

    def unsorted(self, states: Tensor) -> Tensor:
        """From the longest sequence first to the call's order."""
        return states[self.order.argsort()]

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)
