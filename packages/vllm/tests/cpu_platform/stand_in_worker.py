"""Stands in for CUDA graphs and for sleep, which a CPU doesn't have."""

from functools import partial
from types import SimpleNamespace

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager


@torch.inference_mode()
def capture(manager, create_forward_fn, *args, **kwargs):
    """As in a graph, a replay has padded rows, and reads the tensors that its capture was given."""
    for size in manager._capture_descs[CUDAGraphMode.FULL]:
        forward = partial(create_forward_fn(size), CUDAGraphMode.FULL)
        forward()
        manager.graphs[size] = SimpleNamespace(replay=forward)
    manager._graphs_captured = True


class StandInWorker(CPUWorker):
    def compile_or_warm_up_model(self):
        CudaGraphManager.capture = capture
        self.model_runner.jit_warmup_registry.warmup = lambda: None  # there is nothing to compile
        self.model_runner.profile_run()
        self.model_runner.capture_model(profile_only=True)  # a CPU has no workspace to lock
        self.sleep()
        return super().compile_or_warm_up_model()

    @torch.inference_mode()
    def sleep(self, level=1):
        """What a GPU would give back is filled with NaNs."""
        lost = list(self.model_runner.kv_caches)
        if level == 2:
            lost += self.model_runner.model.parameters()
        for tensor in lost:
            tensor.untyped_storage().fill_(255)

    def wake_up(self, tags=None):
        pass
