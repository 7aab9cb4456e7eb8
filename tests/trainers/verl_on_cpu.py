"""A CPU platform for verl, which knows only accelerators. VERL_USE_EXTERNAL_MODULES names this file."""

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform
from verl.utils import distributed


class Device:
    """Does nothing, and has used no memory."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: 0

    def get_device_name(self):
        return "CPU"

    def mem_get_info(self):
        return 0, 0


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = property(lambda self: Device())

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


set_platform(Cpu())
# verl would name the CPU's backend twice.
_start = distributed.initialize_global_process_group_ray
distributed.initialize_global_process_group_ray = lambda timeout_second=None: _start(timeout_second, "gloo")
