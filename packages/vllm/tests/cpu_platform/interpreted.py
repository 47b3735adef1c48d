"""vLLM's real scheduler, model runner and sampler, without the libraries of its CPU build."""

import torch
from vllm.platforms.cpu import CpuPlatform


class InterpretedPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def get_device_communicator_cls(cls):
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_global_graph_pool(cls):
        return None

    @classmethod
    def is_sleep_mode_available(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "stand_in_worker.StandInWorker"
        sizes = vllm_config.compilation_config.cudagraph_capture_sizes
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.cudagraph_capture_sizes = sizes
