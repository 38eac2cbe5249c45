"""What this machine can do at best, to set a fit's time against."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import seconds
from chimod_server.devices.cpu.thread_pool import CORES
from clio_client.contract.blocks import Array


@dataclass(frozen=True)
class Limits:
    products: float  # float32 multiply-adds a second, in a large matrix product on every core
    bandwidth: float  # bytes a second, read from memory by every core

    @classmethod
    def measured(cls) -> Limits:
        square, stream = np.ones((3000, 3000), np.float32), np.ones((CORES, (1 << 27) // CORES), np.int32)
        with ThreadPoolExecutor(CORES) as pool:
            reading = min(seconds(lambda: list(pool.map(np.max, stream))) for _ in range(3))
        multiplying = min(seconds(lambda: square @ square) for _ in range(3))
        return cls(len(square) ** 3 / multiplying, stream.nbytes / reading)

    def floors(self, rows: Array, k: int, iters: int) -> tuple[float, float]:
        """Seconds for every row-centroid product in the rows' type, and for one read an iteration."""
        return iters * k * rows.nbytes / 4 / self.products, iters * rows.nbytes / self.bandwidth
