"""The CUDA back end beside its peers. Needs a card and PyTorch. Exits with 4 if a target is missed.

Every time is a whole call on a tensor. Ours so includes checking the rows, and a pass for the objective.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import clio_ml as cm
from benchmarks import gpu_peers
from benchmarks.harness import Run, fastest, header, machine, race, row, seconds, target
from clio_client.contract.results import KMeansResult

MISSED = 4
ITERS = 20
HEADLINE = 1 << 20, 128, 1024  # rows, columns, k
ROWS = {2: 1 << 22, 128: 1 << 20, 768: 1 << 19}  # by columns
KS = 8, 1024, 16_384
STREAMED_ROWS = 1 << 23


def drawn(count: int, dims: int, blobs: int = 0) -> Any:
    """With no blobs it is noise, where bounds skip the least."""
    generator = torch.Generator("cuda").manual_seed(count + dims + blobs)
    normal = partial(torch.randn, device="cuda", generator=generator)
    rows = normal(count, dims)
    if blobs:
        rows += 1.5 * normal(blobs, dims)[torch.randint(blobs, (count,), device="cuda", generator=generator)]
    return rows


def fit(data: Any, first: Any) -> Callable[[], KMeansResult]:
    return lambda: cm.fit_kmeans(data, k=len(first), iters=ITERS, init_centroids=first)


def insist_on_same(found: KMeansResult, known: KMeansResult, what: str) -> None:
    if (found.centers.tobytes(), found.objective) != (known.centers.tobytes(), known.objective):
        sys.exit(f"WRONG BITS: {what}")


def against(ours: Run, peers: dict[str, Run]) -> tuple[float, float]:
    """Our milliseconds, and those of the fastest peer. The first calls compile."""
    for run in (ours, *peers.values()):
        run()
    times = race({"ours": ours}, peers)
    return 1e3 * times["ours"], 1e3 * fastest(times, peers)[1] if peers else math.nan


def bits() -> bool:
    """At sizes where every block takes several tiles, and copies overlap kernels."""
    for count, dims, k, blobs in (
        (1 << 18, 128, 1024, 64),
        (1 << 16, 768, 700, 0),
        (1 << 20, 2, 4000, 0),
        (1 << 20, 33, 8, 0),
    ):
        rows = drawn(count, dims, blobs)
        on_host = rows.cpu().numpy()
        answers = []
        for device, memory, data in (
            ("cpu", None, on_host),
            ("cuda", None, rows),
            ("cuda", "96MiB", on_host),
        ):
            cm.init(device=device, device_memory=memory)
            answers.append(fit(data, on_host[:k])())
            cm.finalize()
        for found in answers[1:]:
            insist_on_same(found, answers[0], f"{count} x {dims}, k={k}")
    print("same bits as the CPU, in place and streaming", flush=True)
    return True


def iterations(shapes: list[tuple[int, int, int, int]]) -> bool:
    header(
        "rows",
        "k",
        "ours, ms",
        "peers, ms",
        "ratio",
        "ours on float16",
        "peers on float16",
        "our float32 against it",
    )
    ratios, half_ratios = [], []
    for count, dims, k, blobs in shapes:
        rows, times = drawn(count, dims, blobs), []
        for given in (rows, rows.half()):
            both = against(fit(given, given[:k].float().cpu().numpy()), gpu_peers.fits(given, k, ITERS))
            times += [each / ITERS for each in both]
        ours, peers, ours_half, peers_half = times
        ratios.append(peers / ours)
        half_ratios.append(peers_half / ours)
        name = f"{count:,} x {dims}, " + (f"{blobs} blobs" if blobs else "noise")
        row(name, k, ours, peers, ratios[-1], ours_half, peers_half, half_ratios[-1])
    met = len(shapes) > 1 or target("ms an iteration", ours, at_most=1)
    met &= target("times the faster peer, at worst", min(ratios), at_least=2)
    return met & target("times its float16, at worst", min(half_ratios), at_least=1)


def every_shape() -> bool:
    noise = [(count, dims, k, 0) for dims, count in ROWS.items() for k in KS]
    return iterations([*noise, (*HEADLINE, 1024), (*HEADLINE, 64)])


def calls() -> bool:
    """Prediction, and the call with only k."""
    header(
        "rows, in k blobs",
        "k",
        "predict, ms",
        "peer's labels",
        "only k, ms",
        "peer's",
        "objective over the peer's",
    )
    for dims, k in ((128, 8), (128, 1024), (768, 1024)):
        rows = drawn(ROWS[dims], dims, k)
        result, peers = cm.fit_kmeans(rows, k=k), gpu_peers.default_fits(rows, k)
        centroids = torch.from_numpy(result.centers).cuda()
        predicting = against(partial(cm.predict, result.model, rows), gpu_peers.predictions(rows, centroids))
        fitting = against(partial(cm.fit_kmeans, rows, k=k), peers)
        theirs = [cm.fit_kmeans(rows, k=k, iters=0, init_centroids=run()).objective for run in peers.values()]
        row(
            f"{len(rows):,} x {dims}",
            k,
            *predicting,
            *fitting,
            result.objective / min(theirs, default=math.nan),
        )
    return True


def streaming() -> bool:
    link, (_, dims, k) = gpu_peers.link_speed(), HEADLINE
    rows, answers = drawn(STREAMED_ROWS, dims).cpu().numpy(), []
    header(f"{len(rows):,} x {dims} on the host; link {link / 1e9:.0f} GB/s", "ms an iteration")
    for share in (0.6, 0.125):
        cm.init(device="cuda", device_memory=int(share * rows.nbytes), memory=4 * rows.nbytes)
        answers.append(fit(rows, rows[:k])())
        row(f"device memory {share:.0%} of the rows", 1e3 * seconds(fit(rows, rows[:k])) / ITERS)
        cm.finalize()
    insist_on_same(*answers, "the answer depends on how many rows are cached")
    if "flash_kmeans" in gpu_peers.installed():
        theirs = race({}, {"peer": gpu_peers.streaming(rows, k, ITERS)}, rounds=1)["peer"]
        row("flash-kmeans, from pinned memory", 1e3 * theirs / ITERS)
    return True


PARTS = {
    "bits": bits,
    "headline": partial(iterations, [(*HEADLINE, 0)]),
    "shapes": every_shape,
    "calls": calls,
    "streaming": streaming,
}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all by default")
    print(f"{torch.cuda.get_device_name()}; {machine()}")
    met = [PARTS[part]() for part in parser.parse_args().parts or PARTS]
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else MISSED)
