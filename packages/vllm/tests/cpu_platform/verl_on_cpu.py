"""Named in VERL_USE_EXTERNAL_MODULES, this lets verl's FSDP engine run on a CPU."""

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"


set_platform(CpuPlatform())
