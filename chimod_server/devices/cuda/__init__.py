"""An NVIDIA card as a device: its memory, transfers, compiler and launches."""

from chimod_server.devices.cuda.gpu import Gpu, GpuShare

__all__ = ["Gpu", "GpuShare"]
