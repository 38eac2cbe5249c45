"""Other k-means on the card. Each starts with its rows where it likes them, and leaves the card idle."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.harness import Run, seconds
from clio_client.contract.blocks import Array

cupy: Any = import_module("cupy")
CHUNK = 1 << 17  # rows whose scores the plain Lloyd holds at once


def card() -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


def link_speed(nbytes: int = 1 << 30) -> float:
    """Bytes a second from pinned memory to the card."""
    host, device = import_module("cupyx").zeros_pinned(nbytes, np.uint8), cupy.empty(nbytes, np.uint8)
    return nbytes / min(seconds(_waited(lambda: device.set(host))) for _ in range(3))


def resident(rows: Array, first: Array, iters: int) -> dict[str, Run]:
    """flash-kmeans and flashlib where they are installed, and otherwise a plain Lloyd in CuPy."""
    entries = {"flash_kmeans": "batch_kmeans_Euclid", "flashlib": "flash_kmeans"}
    fits = {name: getattr(import_module(name), entry) for name, entry in entries.items() if find_spec(name)}
    if not fits:
        on_card = cupy.asarray(rows)
        return {"plain CuPy": _waited(lambda: _plain_lloyd(on_card, cupy.asarray(first), iters))}
    batch, start = (import_module("torch").from_numpy(array).cuda()[None] for array in (rows, first))

    def run(fit: Any) -> Run:  # flashlib overwrites its start
        return _waited(lambda: fit(batch, len(first), max_iters=iters, init_centroids=start.clone()))

    return {name: run(fit) for name, fit in fits.items()}


def streaming(rows: Array, first: Array, iters: int) -> Run:
    torch, fit = import_module("torch"), import_module("flash_kmeans").kmeans_largeN
    pinned, start = torch.from_numpy(rows).pin_memory(), torch.from_numpy(first)
    return _waited(
        lambda: fit(pinned, len(first), iters, init_centroids=start, device=torch.device("cuda:0"))
    )


def _waited(run: Run) -> Run:
    return lambda: (run(), cupy.cuda.runtime.deviceSynchronize())


def _plain_lloyd(rows: Any, centroids: Any, iters: int) -> None:
    for _ in range(iters):
        halves = (centroids * centroids).sum(axis=1) / 2
        chunks = (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))
        labels = cupy.concatenate([(halves - chunk @ centroids.T).argmin(axis=1) for chunk in chunks])
        sums, counts = cupy.zeros_like(centroids), cupy.bincount(labels, minlength=len(centroids))[:, None]
        cupy.add.at(sums, labels, rows)
        centroids = cupy.where(counts > 0, sums / counts.astype(sums.dtype), centroids)
