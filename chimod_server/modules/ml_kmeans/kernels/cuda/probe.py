"""What a card must get right before it is trusted with a fit."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from chimod_server.devices.cuda import GpuShare
from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.card import Card
from chimod_server.modules.ml_kmeans.kernels import error
from chimod_server.modules.ml_kmeans.kernels.cuda.assigner import CudaAssigner
from chimod_server.modules.ml_kmeans.kernels.cuda.seeder import CudaSeeder
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Array
from clio_client.contract.results import KMeansResult
from clio_client.errors import DeviceError

SOURCE = Path(__file__).with_name("probe.cu")
# Type, columns, centroids and size of values: each way through the kernels, and subnormals.
FITS = [(np.float32, 200, 66, 1.0), (np.float64, 20, 40, 1.0), (np.float32, 3, 5, 1e-41)]


def probe(device: GpuShare, reference: Callable[[Array, Array, int], KMeansResult]) -> None:
    card, resources = device.card_for(), Resources(device=device)
    assert card is not None
    random = np.random.default_rng(0)
    for depth in (64, 256):
        _check_tensor_cores(card, random, depth)
    for dtype, dims, k, size in FITS:
        rows = random.normal(size=(3 * k, dims))
        rows[k // 8 : k * 3 // 4] = rows[0]  # more equal centroids than a shortlist holds
        rows[2 * k :] = (rows[:k] + rows[k - 1 :: -1]) / 2  # too close for fp16 to call
        rows = (rows * size).astype(dtype)
        if not _reproduces(card, resources, rows, rows[:k], reference(rows, rows[:k], 1)):
            raise DeviceError(
                f"the probe failed: a {rows.dtype} fit of {dims} columns gave other bits than it must"
            )
    _check_seeding(card, resources, random)


def _check_seeding(card: Card, resources: Resources, random: np.random.Generator) -> None:
    rows = random.integers(9, size=(1100, 4))  # whole numbers, so that nothing is rounded
    squares = np.square(rows[:, None] - rows[:4]).sum(axis=2)
    running, points = squares[:, 0].cumsum(), rows.astype(np.float32)
    targets = np.array([0, running[40], running[-1] - 1])
    shard = Shard(ArraySource(points, None, resources), resources)
    with closing(shard), closing(CudaSeeder(DeviceRows.of(shard, card))) as seeder:
        total, peak, gains = finish(seeder.trial(points[:1], points[1:4], 1.0))
        found = [total, peak, *gains, *seeder.locate(targets)]
    known_gains = np.maximum(squares[:, :1] - squares[:, 1:], 0).sum(axis=0)
    if found != [running[-1], squares[:, 0].max(), *known_gains, *running.searchsorted(targets, "right")]:
        raise DeviceError("the probe failed: a step of k-means++ gave other numbers than it must")


def _reproduces(card: Card, resources: Resources, rows: Array, first: Array, known: KMeansResult) -> bool:
    shard = Shard(ArraySource(rows, None, resources), resources)
    with closing(shard), closing(CudaAssigner(DeviceRows.of(shard, card), first, repeated=True)) as assigner:
        totals = finish(assigner.assign(first))
        filled = known.counts > 0
        return (
            np.array_equal(totals.counts, known.counts)
            and (totals.means is None or np.array_equal(totals.means[filled], known.centers[filled]))
            and rounded((measure := finish(assigner.evaluate(known.centers, True))).objective)
            == known.objective
            and np.array_equal(np.asarray(measure.labels), np.asarray(known.labels))
            and np.array_equal(np.sqrt(np.asarray(measure.distances)), np.asarray(known.distances))
        )


def _check_tensor_cores(card: Card, random: np.random.Generator, depth: int) -> None:
    """PTX leaves their rounding open. Terms of one sign, far below the sum's last bit, lose the most."""
    with card.turn():
        program = card.program(SOURCE, np.dtype(np.float32))
    lines = program.constants["TILE"]
    left, right = random.uniform(1, 2, (2, lines, depth)).astype(np.float16)
    sizes = 4.0 ** (np.arange(lines)[:, None] % 16)
    start = (random.uniform(1, 2, (lines, lines)) * sizes).astype(np.float32)
    products = left.astype(np.float64) @ right.astype(np.float64).T
    with card.turn(), closing(Workspace(card.arena, card.arena.pool.share(""))) as space:
        arrays = {}
        for name, values in (
            ("left", left.view(np.uint16)),
            ("right", right.view(np.uint16)),
            ("sums", start),
        ):
            arrays[name] = space.array(values.dtype, *values.shape)
            card.compute.upload(arrays[name], values)
        program.launch("multiply", program.record("Factors", **arrays, depth=depth))
        sums = card.compute.download(arrays["sums"])
    worst = np.abs(sums / (start + products) - 1).max()
    if not worst <= error.tensor_cores(depth):
        raise DeviceError(f"the probe failed: tensor cores err by {worst:.2g} in a sum of {depth} products")
