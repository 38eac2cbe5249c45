"""The `Seeder` for dense rows on a card."""

from pathlib import Path

import numpy as np

from chimod_server.devices.cuda.program import Record
from chimod_server.modules.ml_kmeans.kernels.seeder import Outcome
from chimod_server.passes.device_rows import DeviceRows, Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

SOURCE = Path(__file__).with_name("seed.cu")
ROW_BYTES = 16  # at most
TARGETS = 1024  # in one launch


class CudaSeeder:
    def __init__(self, rows: DeviceRows) -> None:
        self._rows, self._card, self._stream = rows, rows.card, rows.card.compute
        info, self._seen = rows.shard.info, 0
        with rows.allocating() as space:
            self._space, self._program = space, self._card.program(SOURCE, info.dtype)
            points, run = self._program.constants["POINTS"], self._program.constants["RUN"]
            self._points = space.array(info.dtype, points, info.dims)
            self._outcome, self._targets = space.array(np.int64, points + 1), space.array(np.int64, TARGETS)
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

    def close(self) -> None:
        with self._card.lock:
            self._space.close()

    def _pass(self, points: Array, scale: float) -> Steps[Array]:
        program, stream = self._program, self._stream
        stream.upload(self._points[: len(points)], points)
        stream.fill(self._outcome)
        stream.fill(self._arrays["subtotals"])
        trial = program.record(
            "Trial", points=self._points, count=len(points), scale=scale, outcome=self._outcome
        )

        def visit(span: Span) -> None:
            program.launch("try_points", span.record(program), trial, self._seeding(span.start))

        yield from self._rows.scan(visit, self._rows.page_rows)
        return stream.download(self._outcome)

    def _seeding(self, start: int) -> Record:
        return self._program.record("Seeding", **self._arrays, start=start, count=self._rows.shard.info.rows)
