"""What the benchmarks cluster: nine fixed workloads, and any number drawn from a seed."""

import gzip
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clio_client.contract.blocks import Array

# From Debian's dataset-fashion-mnist.
FASHION = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
EMBEDDINGS = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
KINDS = ("blobs", "noise", "skewed", "low-rank", "smooth", "duplicated", "sorted", "far")


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], Array]
    k: int
    iters: int

    def load(self, dtype: type = np.float32) -> tuple[Array, Array]:
        """The rows, and k of them at random to start from."""
        rows = np.ascontiguousarray(self.make(), dtype)
        return rows, rows[np.random.default_rng(0).choice(len(rows), self.k, replace=False)]


def blobs(n: int, dims: int, count: int, spread: float = 1.5, seed: int = 0) -> Array:
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((n, dims), np.float32)
    rows += (rng.standard_normal((count, dims), np.float32) * spread)[rng.integers(count, size=n)]
    return rows


def generated(kind: str, n: int, dims: int, k: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    clusters, spread = max(2, int(k * 2 ** rng.uniform(-3, 1))), float(2 ** rng.uniform(-1, 3))
    if kind in ("blobs", "sorted", "far"):
        rows = blobs(n, dims, clusters, spread, seed)
        return rows[np.argsort(rows[:, 0])] if kind == "sorted" else rows + np.float32(1000 * (kind == "far"))
    if kind == "duplicated":
        return blobs(max(2 * k, n // 50), dims, clusters, spread, seed)[
            rng.integers(max(2 * k, n // 50), size=n)
        ]
    noise = rng.standard_normal((n, dims), np.float32)
    if kind == "skewed":
        return np.exp(noise) * np.exp(rng.standard_normal(dims, np.float32))
    if kind == "low-rank":
        rank = max(1, min(dims // 4, 12))
        return noise[:, :rank] @ rng.standard_normal((rank, dims), np.float32) + noise * np.float32(0.05)
    return np.cumsum(noise, axis=1) if kind == "smooth" else noise


def drawn(seed: int, count: int) -> Iterator[Workload]:
    """Widths from 1 to 2048 and k from 2 to 16,384, evenly in their logarithms, within a time budget."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        dims, k = round(2 ** rng.uniform(0, 11)), round(2 ** rng.uniform(1, 14))
        while 8 * k * k * (dims + 30) > 4e10:  # too long even with eight rows a centroid
            dims, k = round(2 ** rng.uniform(0, 11)), round(2 ** rng.uniform(1, 14))
        most = min(4e6, 6e7 / dims, 8e9 / (k * (dims + 30)))
        n = max(8 * k, round(most * 2 ** rng.uniform(-5, 0)))
        iters = 5 if n * k * (dims + 30) > 1e10 else int(rng.choice([10, 20]))
        kind, data_seed = KINDS[(seed + number) % len(KINDS)], int(rng.integers(2**31))
        yield Workload(kind, partial(generated, kind, n, dims, k, data_seed), k, iters)


def tiny() -> list[Workload]:
    shapes = (150, 4, 3, 10), (1000, 2, 8, 20), (4096, 8, 4, 5), (1797, 64, 10, 20), (5000, 128, 64, 10)
    return [Workload("blobs", partial(blobs, n, dims, 2 * k), k, iters) for n, dims, k, iters in shapes]


def fashion_mnist() -> Array:
    return np.frombuffer(gzip.decompress(FASHION.read_bytes()), np.uint8, offset=16).reshape(-1, 784)


def _photos() -> list[Array]:
    from sklearn.datasets import load_sample_images

    return list(load_sample_images().images)


def _patches(count: int = 200_000, side: int = 6) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(_photos()[0], (side, side, 3))[:, :, 0]
    picks = np.random.default_rng(0).choice(math.prod(windows.shape[:2]), count, replace=False)
    return windows[np.unravel_index(picks, windows.shape[:2])].reshape(count, -1)


def _embeddings() -> Array:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(EMBEDDINGS, "model.safetensors"), "np") as tensors:
        return tensors.get_tensor("embeddings.word_embeddings.weight")[::4]


def fixed() -> list[Workload]:
    workloads = [
        Workload("photo pixels", lambda: np.concatenate([p.reshape(-1, 3) for p in _photos()]), 64, 20),
        Workload("12 blobs", lambda: blobs(1_000_000, 8, 12), 8, 20),
        Workload("50 blobs", lambda: blobs(2_000_000, 16, 50), 32, 20),
        Workload("300 blobs", lambda: blobs(150_000, 40, 300), 2000, 8),
        Workload("Gaussian noise", lambda: generated("noise", 200_000, 64, 256, 0), 256, 20),
        Workload("photo patches", _patches, 100, 20),
        Workload("token embeddings", _embeddings, 1024, 10),
    ]
    if not FASHION.exists():
        print(f"Fashion-MNIST is left out: {FASHION} is missing")
        return workloads
    return workloads + [Workload("Fashion-MNIST", fashion_mnist, k, 20) for k in (10, 256)]
