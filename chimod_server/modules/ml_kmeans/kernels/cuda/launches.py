"""The arrays of one assigner on the card, and the launches of a pass over them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.bundle import Bundle
from chimod_server.devices.cuda.program import Launch, Record
from chimod_server.modules.ml_kmeans.kernels.cuda import frame
from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids
from chimod_server.modules.ml_kmeans.kernels.cuda.row_arrays import Labels, rounded_rows
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.device_uploads import Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

SOURCE = Path(__file__).with_name("assign.cu")
LISTS, MAXIMA = 4, 3  # the lengths of two enums in records.cuh
LONGEST_BURST = 16  # passes that are queued between two waits
SPAN_WORK = 1 << 41  # multiply-adds: a few milliseconds, so that a turn can end soon after it is asked to
LEAST_SPAN = 1 << 16  # rows that fill a large card
CACHED_ROW_BYTES = 12 << 20  # of the L2 cache, for the rows that the filter's blocks are reading
RANKING_SCRATCH = 8  # times as much for each row as assigning takes
LEAST_SLAB = 8  # columns: narrower slabs would waste most of each read of a row

type Then = Callable[[Span, DeviceArray, list[Record]], None]  # given a span, its labels and its records


class Launches:
    """Use it only within a turn on the card."""

    def __init__(
        self,
        rows: DeviceRows,
        space: Workspace,
        k: int,
        repeated: bool,
        resident: ResidentCentroids | None = None,
        top: int = 0,
    ) -> None:
        """`resident`, if given, are the only centroids that it will be asked about.

        With `top`, a pass ranks that many centroids for each row, and keeps no labels.
        """
        info, self._top, self._resident = rows.shard.info, top, resident
        self._rows, self._space, self._stream = rows, space, rows.card.compute
        self.program = rows.card.program(SOURCE, info.dtype)
        self.span_rows = min(rows.page_rows, max(LEAST_SPAN, SPAN_WORK // (k * info.dims)))
        self.span_rows = -(-self.span_rows // RANKING_SCRATCH) if top else self.span_rows
        self.chunks = -(-info.dims // self.program.constants["CHUNK"]) * frame.filter_pays(k, info.dims)
        self._records: dict[str, Record] = {}  # those that serve every span
        self._bound: dict[tuple[int, int], tuple[list[Record], Launch | None, list[Launch]]] = {}
        self._labelled = self._rounded_yet = False
        self._allocate_centroids(k)
        self._allocate_lists()
        self._allocate_sums(k, repeated)
        self._allocate_report()
        self._allocate_ranking()
        width = self.chunks * self.program.constants["CHUNK"]
        self._rounded = rounded_rows(rows, space, self.span_rows, width, repeated) if width else None
        self.labels = Labels(rows, space, self.span_rows, repeated)

    def place_frame(self, centroids: Array) -> None:
        largest = self._rows.shard.info.values.largest
        origin, scale = self._resident.placed if self._resident else frame.place(centroids, largest)
        self._stream.upload(self._origin, origin)
        terms = frame.error_terms(len(origin), self.program.constants["CHUNK"])
        self._keep("Frame", origin=self._origin, scale=scale, chunks=self.chunks, **terms)
        self._prepare = self.bind("prepare_centroids")
        self._bound.clear()
        self._rounded_yet = False

    def begin(self, centroids: Array) -> None:
        """The next pass is for these centroids."""
        if self._resident:
            self._resident.load(self._rows, self.centroids["next"])
        else:
            self._stream.upload(self.centroids["next"], centroids)
        self.report.clear()

    def queue_pass(self, then: Then | None = None) -> Steps[None]:
        """Assign every row to the nearest of `centroids["next"]`."""
        self._prepare()
        needed = self._open_rows if self._labelled and then is None else lambda: None
        yield from self._rows.scan(lambda span: self._visit(span, then), self.span_rows, needed)
        self._labelled = True
        self._rounded_yet = self._rounded is not None and self._rounded.kept

    def bind(self, kernel: str, *records: Record) -> Launch:
        return self.program.bind(kernel, *self._records.values(), *records)

    def _open_rows(self) -> Array | None:
        """Which rows this pass will read, if the bounds are on the card and the host has room to hear."""
        marks, record = self.labels.marks, self.program.record
        rounding_for_good = self._rounded is not None and self._rounded.kept and not self._rounded_yet
        if marks is None or rounding_for_good or len(marks) > self._rows.shard.resources.budget.spare:
            return None
        state = record("State", **self.labels.whole)
        self.bind("mark_rows", state, record("Marks", open=marks, count=len(marks)))()
        return self._stream.download(marks)

    def _visit(self, span: Span, then: Then | None) -> None:
        with self.labels.open(span, fresh=not self._labelled) as state:
            key = span.start, span.values.address
            if key not in self._bound:
                self._bound[key] = self._bind_span(span, state)
            records, round_rows, launches = self._bound[key]
            self._stream.fill(self._lengths)
            if round_rows and not self._rounded_yet:
                round_rows()
            for launch in launches:
                launch()
            if then:
                then(span, state["labels"], records)

    def _bind_span(
        self, span: Span, state: dict[str, DeviceArray]
    ) -> tuple[list[Record], Launch | None, list[Launch]]:
        records = [span.record(self.program), self.program.record("State", **state)]
        round_rows = None
        if self._rounded is not None:
            records.append(self.program.record("Rounded", **self._rounded.of(span.rows)))
            round_rows = self.bind("round_rows", *records)
        return records, round_rows, [self.bind(kernel, *records) for kernel in self._kernels()]

    def _kernels(self) -> list[str]:
        if self._top:
            return ["open_rows", "find_minima", "cut_at_top", "shortlist", "rank_candidates"]
        filtering = ["filter", "judge", "shortlist", "recheck"] if self.chunks else []
        return [
            "open_rows",
            *filtering,
            "compare_all",
            "gather_rows" if "Slab" in self._records else "move_rows",
        ]

    def _keep(self, name: str, /, **fields: DeviceArray | float) -> None:
        self._records[name] = self.program.record(name, **fields)

    def _allocate_centroids(self, k: int) -> None:
        info, array, constants = self._rows.shard.info, self._space.array, self.program.constants
        padded = -(-k // constants["TILE"]) * constants["TILE"]
        self._origin = array(np.float64, info.dims)
        self.centroids = {name: array(info.dtype, k, info.dims) for name in ("values", "before", "next")}
        self._stream.fill(self.centroids["values"])
        self._keep(
            "Centroids",
            **self.centroids,
            shifts=array(np.float64, k),
            halves=array(np.uint16, padded, self.chunks * constants["CHUNK"]),
            terms=array(np.float32, padded, 2),
            slack=array(np.float64, padded),
            count=k,
            dims=info.dims,
        )

    def _allocate_lists(self) -> None:
        array, room, constants = self._space.array, self.span_rows, self.program.constants
        filtered = room if self.chunks else 0
        self._lengths = array(np.uint32, LISTS)
        most = constants["MOST_RANKED" if self._top else "CANDIDATES"]
        self._keep(
            "Work",
            lengths=self._lengths,
            rows=array(np.int32, LISTS, room),
            cuts=array(np.float32, filtered),
            found=array(np.uint32, filtered),
            candidates=array(np.int32, filtered, most),
            left=array(np.int32, room),
            room=room,
            most=most,
        )
        shape = constants["MOST_SLICES"], filtered
        best, second = array(np.float32, *shape), array(np.float32, *shape)
        self._keep("Least", best=best, second=second, labels=array(np.int32, *shape))
        blocks = self.program.blocks("filter")
        in_use = blocks * constants["TILE"] * self.chunks * constants["CHUNK"] * 2
        least = -(-in_use // CACHED_ROW_BYTES) if self.chunks > constants["STAGES"] else 1
        self._keep("Slicing", least=constants["MOST_SLICES"] if self._top else least, blocks=blocks)

    def _allocate_sums(self, k: int, repeated: bool) -> None:
        info, array = self._rows.shard.info, self._space.array
        forms = limbs_for(self._rows.shard.whole)
        limbs = len(forms[0].magic) * repeated
        mass_limbs = len(forms[1].magic) * (repeated and info.weights is not None)
        self.sums = {
            "counts": array(np.int64, k),
            "values": array(np.int64, k, limbs, info.dims),
            "mass": array(np.int64, k, mass_limbs, 1),
            "changed": array(np.uint32, k),
        }
        for each in self.sums.values():
            self._stream.fill(each)
        magics = {}
        for name, form in zip(("magic", "mass_magic"), forms, strict=True):
            magics[name] = array(np.float64, len(form.magic))
            self._stream.upload(magics[name], form.magic)
        self._keep("Sums", **self.sums, **magics, limbs=limbs, mass_limbs=mass_limbs)
        words = self.program.constants["BLOCK_SUMS"] // k - 1 - mass_limbs  # for each cluster's values
        columns = words // limbs if limbs else info.dims
        if words >= 0 and columns >= min(info.dims, LEAST_SLAB):
            self._keep("Slab", clusters=k, columns=min(columns, info.dims))

    def _allocate_report(self) -> None:
        of_a_pass = {"lengths": LISTS, "maxima": MAXIMA, "undecided": 1, "empty": 1, "shift": 1, "stopped": 1}
        lengths = of_a_pass | {"moves": LONGEST_BURST, "accumulator": ACCUMULATOR_DIGITS}
        self.report = Bundle(self._space, self._stream, lengths)
        fields = {name: self.report[name] for name in of_a_pass}
        self._keep("Report", **fields | {"shift": self.report["shift"].view(np.float64)})
        self.distances = self._space.array(np.float64, self.span_rows)

    def _allocate_ranking(self) -> None:
        if not self._top:
            return
        array, room = self._space.array, self.span_rows
        self.ranking = {
            "labels": array(np.int32, room, self._top),
            "distances": array(np.float64, room, self._top),
        }
        minima = array(np.float32, room, self.program.constants["MOST_SLICES"], 32)
        self._keep("Ranking", **self.ranking, minima=minima, left=self.report["undecided"], top=self._top)
