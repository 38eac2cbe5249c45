"""The `Assigner` for dense Euclidean rows on a card. Centroids and sums stay there between iterations."""

from collections.abc import Callable
from time import monotonic

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cuda.answers import Answers
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.program import Record
from chimod_server.modules.ml_kmeans.kernels.assigner import (
    NO_FUSION,
    ClusterSums,
    Evaluation,
    FusedLimits,
    FusedResult,
    VisitMeasured,
)
from chimod_server.modules.ml_kmeans.kernels.cuda.launches import LONGEST_BURST, Launches
from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids
from chimod_server.numerics.csr_view import UNWEIGHTED
from chimod_server.numerics.superaccumulator import accumulated_units
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.device_uploads import Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

BURST_SECONDS = 4e-3  # of passes between two waits: a wait then costs little, and a turn can still end soon
FUSED_SECONDS = 0.5  # after this long, Lloyd's loop gets to report progress and to save its state
SMALL_SUMS = 1 << 18  # bytes that cost about as little to fetch as to leave on the card
VISITED_ROWS = 1 << 16  # whose labels and distances the host holds at a time
# Past these shares of the rows, the frame may be badly placed.
MOST_UNSURE, MOST_CROWDED = 1 / 2, 1 / 64

type Report = dict[str, Array]


class CudaAssigner:
    def __init__(
        self, rows: DeviceRows, first: Array, repeated: bool, resident: ResidentCentroids | None = None
    ) -> None:
        """Unless `repeated`, it will only be asked to measure, and only once."""
        self._rows, self._shard, self._stream = rows, rows.shard, rows.card.compute
        self._divides = repeated and self._shard.alone
        self._passes = 0
        self._next_placing = 0  # the pass from which the frame may be placed again
        self._misplaced = True
        with rows.allocating() as space:
            self._space, self._launches = space, Launches(rows, space, len(first), repeated, resident)

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        return self._rows.in_turns(self._assign(centroids, fusion if self._divides else NO_FUSION))

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        return self._rows.in_turns(self._evaluate(centroids, labels))

    def visit_measured(self, centroids: Array, visit: VisitMeasured) -> Steps[None]:
        return self._rows.in_turns(self._visit_measured(centroids, visit))

    def labels(self, start: int, stop: int) -> Array:
        # No turn: the caller may hold a pinned page that the job whose turn it is waits for.
        return self._launches.labels.read(start, stop)

    def close(self) -> None:
        self._rows.card.release(self._space)
        self._launches.labels.close()

    def _assign(self, centroids: Array, fusion: FusedLimits) -> Steps[ClusterSums]:
        """Queue bursts of iterations until one stops. Those behind it in its burst do nothing."""
        self._begin(centroids)
        moves: list[int] = []
        began, burst, allowed = monotonic(), 1, fusion.iterations
        while True:
            queued = monotonic()
            burst = min(burst, allowed + 1 - len(moves))
            for place in range(burst):
                yield from self._launches.queue_pass()
                done = len(moves) + place
                self._queue_update(fusion, place, first=done == 0, last=done == allowed)
            report = self._launches.report.fetch()
            finished = report["moves"][report["moves"] > 0].tolist()
            moves += finished
            self._passes += len(finished)
            if report["stopped"][0]:
                self._end(report)
                return self._totals(report, moves, fusion)
            self._launches.report.clear()
            now = monotonic()
            burst = max(1, min(int(burst * BURST_SECONDS / (now - queued)), LONGEST_BURST))
            if now - began > FUSED_SECONDS:
                allowed = len(moves)

    def _queue_update(self, fusion: FusedLimits, place: int, first: bool, last: bool) -> None:
        """Move the centroids to their means, unless the host has to look at this iteration."""
        launches = self._launches
        most_unsure, most_crowded = self._tolerated(self._passes + place)
        iteration = launches.program.record(
            "Iteration",
            first=first,
            last=last,
            shift=fusion.shift,
            filled=fusion.filled,
            unit=fusion.unit,
            most_unsure=most_unsure,
            most_crowded=most_crowded,
            moves=launches.report["moves"][place:],
        )
        if self._divides:
            launches.bind("divide_sums", iteration)()
        if not last and (fusion.unit or fusion.filled or fusion.shift >= 0):
            launches.bind("check_means", iteration)()
        launches.bind("finish_iteration", iteration)()

    def _totals(self, report: Report, moves: list[int], fusion: FusedLimits) -> ClusterSums:
        download, sums, centroids = self._stream.download, self._launches.sums, self._launches.centroids
        opened, unsure, crowded, moved = report["lengths"].tolist()
        k, divided = len(sums["counts"]), self._divides and not report["undecided"][0]
        needed = not divided or k == 1 or sums["values"].nbytes <= SMALL_SUMS
        fused = None
        if moves:
            previous = download(centroids["before"]) if fusion.filled else None
            fused = FusedResult(moves, download(centroids["values"]), previous)
        return ClusterSums(
            counts=download(sums["counts"]),
            sums=download(sums["values"]) if needed else np.empty((k, 0, 0), np.int64),
            mass=download(sums["mass"]) if sums["mass"].nbytes else None,
            changed=download(sums["changed"]) != 0,
            moved=moved,
            device="cuda",
            scored=max(opened, crowded) * k,
            rechecked=max(unsure, crowded) if self._launches.chunks else 0,
            means=download(centroids["next"]) if divided else None,
            fused=fused,
        )

    def _evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        if not labels:
            return (yield from self._measure(centroids, lambda *_: None))
        answers = Answers(self._rows.card, self._shard.source.on_card, self._shard.info.rows)
        measure = yield from self._measure(centroids, lambda span, *found: answers.put(span.rows, *found))
        return measure._replace(labels=answers.labels, distances=answers.distances)

    def _visit_measured(self, centroids: Array, visit: VisitMeasured) -> Steps[None]:
        def fetch(span: Span, labels: DeviceArray, distances: DeviceArray) -> None:
            download = self._stream.download
            for start in range(0, len(labels), VISITED_ROWS):
                some = slice(start, min(start + VISITED_ROWS, len(labels)))
                weights = UNWEIGHTED if span.weights is None else frozen(download(span.weights[some]))
                first = self._shard.first_row + span.start + start
                visit(first, 0, weights, download(labels[some]), download(distances[some]))

        yield from self._measure(centroids, fetch)

    def _measure(
        self, centroids: Array, then: Callable[[Span, DeviceArray, DeviceArray], None]
    ) -> Steps[Evaluation]:
        """`then` gets each span with its labels and distances."""
        launches = self._launches
        output = launches.program.record(
            "Output", distances=launches.distances, accumulator=launches.report["accumulator"]
        )

        def add_up(span: Span, labels: DeviceArray, records: list[Record]) -> None:
            launches.bind("measure_rows", output, *records)()
            then(span, labels, launches.distances)

        self._begin(centroids)
        yield from launches.queue_pass(add_up)
        report = launches.report.fetch()
        self._end(report)
        counts = self._stream.download(launches.sums["counts"])
        return Evaluation(accumulated_units(report["accumulator"]), counts, None, None, "cuda")

    def _begin(self, centroids: Array) -> None:
        if self._misplaced:
            self._launches.place_frame(centroids)
            # The first centroids may have been a poor guide. A new frame costs a pass, so try ever less.
            self._next_placing = 4 * self._passes
        self._launches.begin(centroids)

    def _end(self, report: Report) -> None:
        _, unsure, crowded, _ = report["lengths"].tolist()
        most_unsure, most_crowded = self._tolerated(self._passes)
        self._misplaced = unsure > most_unsure or crowded > most_crowded
        self._passes += 1

    def _tolerated(self, in_pass: int) -> tuple[int, int]:
        """The unsure and the crowded rows that are no reason to place the frame again."""
        rows = self._shard.info.rows
        if not self._launches.chunks or in_pass < self._next_placing:
            return rows, rows
        return int(rows * MOST_UNSURE), int(rows * MOST_CROWDED)
