"""The `Assigner` for dense Euclidean rows on a card. A pass waits for the card once, at its end."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.mirror import Mirror
from chimod_server.devices.cuda.program import Record
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, Evaluation, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.cuda import frame
from chimod_server.modules.ml_kmeans.kernels.cuda.row_arrays import Labels, rounded_rows
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS, accumulated_units
from chimod_server.passes.device_rows import DeviceRows, Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

SOURCE = Path(__file__).with_name("assign.cu")
LISTS = 4  # OPEN, UNSURE, CROWDED and MOVED in records.cuh
SPAN_WORK = 1 << 40  # multiply-adds: a few milliseconds, so that a turn can end soon after it is asked to
LEAST_SPAN = 1 << 16  # rows that fill a large card

Then = Callable[[Span, DeviceArray, list[Record]], None]  # given a span, its labels and its records


class CudaAssigner:
    def __init__(self, rows: DeviceRows, first: Array, repeated: bool) -> None:
        """Unless `repeated`, it will only be asked to measure, and only once."""
        self._rows, self._shard, self._card, self._stream = rows, rows.shard, rows.card, rows.card.compute
        self._most = min(rows.page_rows, max(LEAST_SPAN, SPAN_WORK // first.size))
        self._passes = 0
        self._placed = 0  # the pass in which the frame was last placed
        self._misplaced = True
        self._records: dict[str, Record] = {}  # those that serve every span
        with rows.allocating() as space:
            self._space, self._program = space, self._card.program(SOURCE, self._shard.info.dtype)
            self._allocate(len(first), repeated)

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        yield from self._rows.in_turns(self._pass(centroids))
        host = self._mirror.host
        opened, unsure, crowded, moved = host["lengths"].tolist()
        return ClusterSums(
            counts=host["counts"],
            sums=host["values"],
            mass=host["mass"] if host["mass"].size else None,
            changed=host["changed"] != 0,
            moved=moved,
            device="cuda",
            scored=max(opened, crowded) * len(centroids),
            rechecked=max(unsure, crowded) if self._chunks else 0,
            means=host["means"] if host["means"].size and not host["doubts"] else None,
        )

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        rows = self._shard.info.rows
        all_labels, all_distances = (np.empty(rows, np.int32), np.empty(rows)) if labels else (None, None)

        def add_up(span: Span, found: DeviceArray, records: list[Record]) -> None:
            distances = self._distances[: len(found)]
            self._launch("measure_rows", self._program.record("Output", values=distances), *records)
            if all_labels is not None and all_distances is not None:
                self._stream.download(found, all_labels[span.rows])
                self._stream.download(distances, all_distances[span.rows])

        yield from self._rows.in_turns(self._pass(centroids, add_up))
        host = self._mirror.host
        return Evaluation(
            accumulated_units(host["accumulator"]), host["counts"].copy(), all_labels, all_distances, "cuda"
        )

    def labels(self, start: int, stop: int) -> Array:
        # No turn: the caller may hold a pinned page that the job whose turn it is waits for.
        return self._labels.read(start, stop)

    def close(self) -> None:
        with self._card.lock:
            self._space.close()
        self._labels.close()

    def _allocate(self, k: int, repeated: bool) -> None:
        info, array, most = self._shard.info, self._space.array, self._most
        chunk, tile = self._program.constants["CHUNK"], self._program.constants["TILE"]
        self._chunks = -(-info.dims // chunk) if frame.filter_pays(k, info.dims) else 0
        width, padded = self._chunks * chunk, -(-k // tile) * tile
        self._origin = array(np.float64, info.dims)
        self._centroids = {
            "values": array(info.dtype, k, info.dims),
            "before": array(info.dtype, k, info.dims),
            "shifts": array(np.float64, k),
            "halves": array(np.uint16, padded, width),
            "terms": array(np.float32, padded, 2),
            "slack": array(np.float64, padded),
        }
        self._stream.fill(self._centroids["values"])
        self._lengths, self._distances = array(np.uint32, LISTS), array(np.float64, most)
        lists = {
            "rows": array(np.int32, LISTS, most),
            "cuts": array(np.float32, most),
            "left": array(np.int32, most),
        }
        self._keep("Work", lengths=self._lengths, room=most, **lists)
        self._allocate_results(k, repeated)
        self._rounded = rounded_rows(self._rows, self._space, most, width, repeated) if width else None
        self._labels = Labels(self._rows, self._space, most, repeated)

    def _allocate_results(self, k: int, repeated: bool) -> None:
        info, whole = self._shard.info, self._shard.whole
        forms = limbs_for(whole)
        limbs = len(forms[0].magic) * repeated
        mass_limbs = len(forms[1].magic) * (repeated and info.weights is not None)
        report = {
            "lengths": (LISTS,),
            "largest_shift": (),
            "changed": (k,),
            "accumulator": (ACCUMULATOR_DIGITS,),
            "doubts": (),
        }
        sums = {"counts": (k,), "values": (k, limbs, info.dims), "mass": (k, mass_limbs, 1)}
        divides = repeated and info.rows == whole.rows
        self._mirror = mirror = Mirror(
            self._space,
            {name: (np.int64, shape) for name, shape in (report | sums).items()}
            | {"means": (info.dtype, (k * divides, info.dims))},
        )
        mirror.clear(self._stream)
        magics = {}
        for name, form in zip(("magic", "mass_magic"), forms, strict=True):
            magics[name] = self._space.array(np.float64, len(form.magic))
            self._stream.upload(magics[name], form.magic)
        self._keep("Report", **{name: mirror.device[name] for name in report})
        arrays = {name: mirror.device[name] for name in (*sums, "means")}
        self._keep("Sums", **arrays, **magics, limbs=limbs, mass_limbs=mass_limbs)

    def _pass(self, centroids: Array, then: Then | None = None) -> Steps[None]:
        info, stream, arrays = self._shard.info, self._stream, self._centroids
        self._passes += 1
        if self._misplaced:
            self._place(centroids)
        arrays["values"], arrays["before"] = arrays["before"], arrays["values"]
        stream.upload(arrays["values"], centroids)
        self._keep("Centroids", **arrays, count=len(centroids), dims=info.dims)
        self._mirror.clear(stream, before="counts")
        self._launch("prepare_centroids")
        yield from self._rows.scan(lambda span: self._visit(span, then), self._most)
        if then is None and self._mirror.host["means"].size:
            self._launch("divide_sums")
        self._mirror.fetch(stream)
        stream.finish()
        # The first centroids may have been a poor guide. Trying again costs about a pass, so do it ever less.
        _, unsure, crowded, _ = self._mirror.host["lengths"].tolist()
        struggling = self._chunks > 0 and (unsure > info.rows / 2 or crowded > info.rows / 64)
        self._misplaced = struggling and self._passes >= 4 * (self._placed - 1)

    def _place(self, centroids: Array) -> None:
        origin, scale = frame.place(centroids, self._shard.info.values.largest)
        self._stream.upload(self._origin, origin)
        terms = frame.error_terms(len(origin))
        self._keep("Frame", origin=self._origin, scale=scale, chunks=self._chunks, **terms)
        self._placed = self._passes

    def _visit(self, span: Span, then: Then | None) -> None:
        record = self._program.record
        with self._labels.open(span, fresh=self._passes == 1) as state:
            records = [span.record(self._program), record("State", **state)]
            kernels = ["open_rows", "compare_all", "move_rows"]
            if self._rounded is not None:
                records.append(record("Rounded", **self._rounded.of(span.rows)))
                stale = self._placed == self._passes or not self._rounded.kept
                kernels[1:1] = ["round_rows"] * stale + ["filter", "recheck"]
            self._stream.fill(self._lengths)
            for kernel in kernels:
                self._launch(kernel, *records)
            if then:
                then(span, state["labels"], records)

    def _keep(self, name: str, /, **fields: DeviceArray | float) -> None:
        self._records[name] = self._program.record(name, **fields)

    def _launch(self, kernel: str, *records: Record) -> None:
        self._program.launch(kernel, *self._records.values(), *records)
