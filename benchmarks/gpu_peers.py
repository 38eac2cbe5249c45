"""Other k-means on the card. Each starts with its rows where it likes them, and leaves the card idle."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.harness import Run, name_missing, seconds

# The function of each package that fits a batch of tensors.
PEERS = {"flash_kmeans": "batch_kmeans_Euclid", "flashlib": "flash_kmeans"}
NARROWEST = 16  # columns that their kernels take, so narrower rows are padded for them beforehand


def installed() -> dict[str, Any]:
    if missing := [name for name in PEERS if not find_spec(name)]:
        name_missing(*missing)
    return {name: getattr(import_module(name), entry) for name, entry in PEERS.items() if name not in missing}


def link_speed(nbytes: int = 1 << 30) -> float:
    """Bytes a second from pinned memory to the card."""
    host = torch.zeros(nbytes, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return nbytes / min(seconds(waited(lambda: device.copy_(host))) for _ in range(3))


def padded(rows: Any) -> Any:
    """As a batch of one."""
    return torch.nn.functional.pad(rows, (0, max(0, NARROWEST - rows.shape[1])))[None]


def fits(rows: Any, k: int, iters: int) -> dict[str, Run]:
    """From the first k rows."""
    batch = padded(rows)

    def run(fit: Any) -> None:
        fit(batch, k, max_iters=iters, init_centroids=batch[:, :k].clone())  # flashlib overwrites its start

    return {name: waited(partial(run, fit)) for name, fit in installed().items()}


def default_fits(rows: Any, k: int) -> dict[str, Run]:
    """Each returns its centroids."""

    def run(fit: Any) -> Any:
        return fit(rows[None], k)[1][0].cpu().numpy()

    return {name: partial(run, fit) for name, fit in installed().items()}


def predictions(rows: Any, centroids: Any) -> dict[str, Run]:
    """They give labels only."""
    if not find_spec("flashlib"):
        return {}
    assign = import_module("flashlib.primitives.kmeans.triton.assign").euclid_assign_triton
    return {"flashlib": waited(partial(assign, padded(rows), padded(centroids)))}


def streaming(rows: Any, k: int, iters: int) -> Run:
    fit, pinned = import_module("flash_kmeans").kmeans_largeN, torch.from_numpy(rows).pin_memory()
    return waited(
        lambda: fit(pinned, k, iters, init_centroids=pinned[:k].clone(), device=torch.device("cuda:0"))
    )


def waited(run: Run) -> Run:
    return lambda: (run(), torch.cuda.synchronize())
