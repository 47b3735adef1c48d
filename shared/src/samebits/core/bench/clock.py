"""Measures one call: its time on the GPU, its time in an eager loop, and its memory."""

import time
from collections.abc import Callable

import torch

_CYCLES_PER_MICROSECOND = 2000  # an upper bound
_WALL_SAMPLE_SECONDS = 2e-3
_LONGEST_LAUNCHES = 5000  # microseconds; a longer call hides the rest behind its own work


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        if self.on_gpu:
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self._cache_filler = torch.ones(cache_bytes, device=device)  # four times the cache

    def gpu_time(self, call: Callable[[], object], host_microseconds: float) -> float:
        """Microseconds from a cold L2, with the launches queued beforehand."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for patience in (2, 8, 32):
            self._cache_filler.sum()  # reading leaves no dirty lines for the call to write back
            delay = patience * (min(host_microseconds, _LONGEST_LAUNCHES) + 100)
            torch.cuda._sleep(int(delay * _CYCLES_PER_MICROSECOND))
            start.record()
            call()
            end.record()
            queued_in_time = not start.query()  # never, for a call that waits for the GPU
            end.synchronize()
            if queued_in_time or host_microseconds > _LONGEST_LAUNCHES:
                break
        return start.elapsed_time(end) * 1e3

    def wall_time(self, call: Callable[[], object], repeats: int) -> float:
        """Microseconds a call, in a loop that ends when the device does."""
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        self._wait()
        return (time.perf_counter() - start) / repeats * 1e6

    def repeats_for(self, microseconds: float) -> int:
        fewest = 2 if microseconds < _LONGEST_LAUNCHES else 1
        return max(fewest, round(_WALL_SAMPLE_SECONDS * 1e6 / microseconds))

    def peak_bytes(self, call: Callable[[], object]) -> int:
        """Beyond what was allocated before, so outputs and gradients count."""
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        call()
        return torch.cuda.max_memory_allocated(self.device) - before

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
