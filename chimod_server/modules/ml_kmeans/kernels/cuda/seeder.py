"""The `Seeder` for dense rows on a card."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from chimod_server.devices.cuda.program import Record
from chimod_server.modules.ml_kmeans.kernels.seeder import Outcome
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.device_uploads import Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

SOURCE = Path(__file__).with_name("seed.cu")
ROW_BYTES = 16  # at most
TARGETS = 1024  # in one launch
# Steps between two waits: as many as read this many bytes, which takes some tens of milliseconds.
BURST_BYTES, LONGEST_BURST = 1 << 35, 64


class CudaSeeder:
    def __init__(self, rows: DeviceRows) -> None:
        self._rows, self._card, self._stream = rows, rows.card, rows.card.compute
        info, self._seen = rows.shard.info, 0
        with rows.allocating() as space:
            self._space, self._program = space, self._card.program(SOURCE, info.dtype)
            points, run = self._program.constants["POINTS"], self._program.constants["RUN"]
            self._points = space.array(info.dtype, points, info.dims)
            self._outcome, self._targets = space.array(np.int64, points + 1), space.array(np.int64, TARGETS)
            self._count, self._scale = space.array(np.int64, 1), space.array(np.float64, 1)
            self._trial = self._program.record(
                "Trial", points=self._points, count=self._count, scale=self._scale, outcome=self._outcome
            )
            self._arrays = {
                "nearest": space.array(info.dtype, info.rows),
                "units": space.array(np.int64, info.rows),
                "subtotals": space.array(np.int64, -(-info.rows // run)),
            }
            self._stream.fill(self._arrays["nearest"], 0xFF)  # NaN, which any distance replaces

    def trial(self, centres: Array, candidates: Array, scale: float) -> Steps[Outcome]:
        for centre in centres[self._seen : -1]:  # only when a fit resumes
            yield from self._rows.in_turns(self._pass(centre[None], 0.0))
        points = np.concatenate([centres[-1:], candidates])
        outcome = yield from self._rows.in_turns(self._pass(points, scale))
        self._seen = len(centres)
        return Outcome(int(outcome[0]), float(outcome.view(np.float64)[-1]), outcome[1 : len(points)])

    def locate(self, targets: Array) -> Array:
        found = np.empty(len(targets), np.int64)
        with self._card.turn():
            for start in range(0, len(targets), TARGETS):
                some = slice(start, start + TARGETS)
                values = self._targets[: len(targets[some])]
                self._stream.upload(values, targets[some])
                record = self._program.record("Targets", values=values, count=len(values))
                self._program.launch("locate", self._seeding(0), record)
                self._stream.download(values, found[some])
        return found

    def grow(self, first: Array, k: int, seed: int, progress: Callable[[int], Event]) -> Steps[Array]:
        """All of k-means++ from its first centre, for a shard that is alone."""
        return self._rows.in_turns(self._grow(first, k, seed, progress))

    def close(self) -> None:
        self._card.release(self._space)

    def _pass(self, points: Array, scale: float) -> Steps[Array]:
        self._set_trial(points, scale)
        yield from self._queue_trial()
        return self._stream.download(self._outcome)

    def _grow(self, first: Array, k: int, seed: int, progress: Callable[[int], Event]) -> Steps[Array]:
        program, stream, info = self._program, self._stream, self._rows.shard.info
        centres, counters = self._space.array(info.dtype, k, info.dims), self._space.array(np.int64, 2)
        stream.upload(centres[:1], first)
        stream.upload(counters, np.array([1, 0]))
        self._set_trial(first, 0.0)
        growth = program.record(
            "Growth", centres=centres, found=counters[:1], step=counters[1:], k=k, dims=info.dims, seed=seed
        )
        targets = program.record("Targets", values=self._targets, count=program.constants["MANY"])
        choose = program.bind("choose_centre", self._trial, growth, self._seeding(0), targets)
        locate = program.bind("locate", self._seeding(0), targets)
        burst = min(-(-BURST_BYTES // (info.rows * info.dims * info.dtype.itemsize)), LONGEST_BURST)
        found, step = 1, 0
        while found < k:
            for _ in range(steps := min(burst, k - found + 1)):
                yield from self._queue_trial()
                choose()
                locate()
                yield from self._take_candidates(targets)
            step += steps
            found, taken = stream.download(counters).tolist()
            yield progress(found)
            if taken < step:  # there are no more distinct rows
                break
        return stream.download(centres[:found])

    def _set_trial(self, points: Array, scale: float) -> None:
        self._stream.upload(self._points[: len(points)], points)
        self._stream.upload(self._count, np.array([len(points)]))
        self._stream.upload(self._scale, np.array([scale]))
        self._stream.fill(self._outcome)

    def _queue_trial(self) -> Steps[None]:
        self._stream.fill(self._arrays["subtotals"])
        return self._each_span("try_points")

    def _take_candidates(self, targets: Record) -> Steps[None]:
        if self._rows.resident:
            yield from self._each_span("take_candidates", targets)
            return
        # Streaming every page again would cost far more than a wait.
        positions = self._stream.download(self._targets[: self._program.constants["MANY"]])
        self._stream.upload(
            self._points[1 : 1 + len(positions)], (yield from self._rows.shard.fetch(positions))
        )

    def _each_span(self, kernel: str, *records: Record) -> Steps[None]:
        def visit(span: Span) -> None:
            rows, seeding = span.record(self._program), self._seeding(span.start)
            self._program.launch(kernel, rows, self._trial, seeding, *records)

        return self._rows.scan(visit, self._rows.page_rows)

    def _seeding(self, start: int) -> Record:
        return self._program.record("Seeding", **self._arrays, start=start, count=self._rows.shard.info.rows)
