"""What an operator decides about a runtime."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chimod_server.devices.cpu.machine import usable_memory
from clio_client.errors import ParamsError

DEVICES = ("auto", "cpu", "cuda")
LEAST_MEMORY = 1 << 20

_SIZE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Bytes, from a count or from text such as "512MiB" (powers of 1024) or "2GB" (powers of 1000)."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ParamsError(f"{size!r:.80} is not a size; write it like 512MiB or 2GiB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((unit or " ").lower()))


def parse_sizes(**sizes: str | int | None) -> dict[str, Any]:
    """Those that are given, in bytes."""
    return {name: parse_size(size) for name, size in sizes.items() if size is not None}


def format_size(nbytes: float) -> str:
    power = min(4, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@dataclass(frozen=True)
class Settings:
    data_dir: Path | None = None  # None: a temporary one, and nothing outlives the runtime
    memory: int = usable_memory() // 2  # for pages, per-row state and centroids
    device: str = "auto"
    device_memory: int | None = None
    checkpoint_seconds: float = 2.0  # the least time between two checkpoints of a submitted job
    job_days: float = 7.0  # how long a submitted job is kept after it ends
    temporary_days: float = 1.0  # how long an unnamed dataset is kept unused
    scheduler: str | None = None  # the address of a Dask scheduler, whose workers take large fits
    spread_from: int = 32 << 20  # the bytes of the smallest dataset that goes to them

    def __post_init__(self) -> None:
        if self.memory < LEAST_MEMORY:
            raise ParamsError(f"memory must be at least 1 MiB, not {format_size(self.memory)}")
        if self.device not in DEVICES:
            raise ParamsError(f"device must be one of {', '.join(DEVICES)}, not {self.device!r:.80}")
        for name in ("checkpoint_seconds", "job_days", "temporary_days"):
            if not getattr(self, name) > 0:
                raise ParamsError(f"{name} must be above 0, not {getattr(self, name)}")
