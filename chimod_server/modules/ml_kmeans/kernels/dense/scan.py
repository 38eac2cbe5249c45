"""Score a group's picked rows against its centroids, and keep each row's two least scores.

A score is packed as its float32 bits, which order as integers do, with the centroid's place in the low ones.
Each step of the arithmetic also fetches a little of some later rows. Asking for them all at once would stall
the core, and then leave memory idle.
"""

from functools import partial, reduce
from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import (
    LANES,
    REGISTER_LANES,
    Bundle,
    columns_of,
    fold_each,
    gathered,
    in_lanes,
    joined,
    registers_of,
    totals_of,
)
from chimod_server.devices.cpu.memory import LINE
from chimod_server.devices.cpu.vector import (
    F32,
    I1,
    I32,
    REGISTERS,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.expansion import Expansion
from chimod_server.modules.ml_kmeans.kernels.dense.picks import lead_for, pad
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Int8
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    HOME,
    INFINITE,
    MOST_TRANSPOSED,
    MOVERS,
    PANEL,
    SHOWN,
    SIDE,
)
from chimod_server.modules.ml_kmeans.kernels.dense.scores import Differences, Products, Scores, scores_of
from chimod_server.numerics.norms import Euclidean

MOST_PACKED = 8192  # items of a group's centroids
EXPANDED_DIMS, EXPANDED_CENTROIDS = 3, 9  # the least for which an `Expansion` pays
MARGIN = 1.002  # on an upper bound, for most scores' error; too little costs only a re-check
PAIR = 2  # centroids that are scored together when their columns are in the lanes
# The instructions that it takes to transpose an item of a register of rows, to finish a register of scores,
# to fold a register of totals, and to find a row's two least scores in a panel.
TRANSPOSING, FINISHING, FOLDING, CHOOSING = 7, 9, 4, 14


@vector_code(types.int64, separate=True)
def scan(
    code: Code, view: Any, uppers: Buffer, group: Value, which: Value, picks: Buffer, count: Value, tile: Any
) -> Value:
    """Against one list of the group's members, in the cheapest shape. Returns the number of scores.

    Unless `which` is HOME, a score that is beyond the row's upper bound may come without its place.
    """
    scanner = _Scan(code, view, uppers, group, which, picks, count, tile)
    tile.expansion_error.store(0, code.constant(F32, 0, 2))
    shapes = [(scanner.columns_cost(), scanner.columns_in_lanes)]
    if not isinstance(view.quantizer, Int8):  # it is only tried on wide rows
        shapes.append((scanner.rows_cost(), scanner.rows_in_lanes))
    if isinstance(scanner.scores, Products):
        shapes.append((scanner.centroids_cost(), partial(scanner.centroids_in_lanes, scanner.scores)))
    least = reduce(Value.min, (cost * len(shapes) + number for number, (cost, _) in enumerate(shapes)))
    for number, (cost, shape) in enumerate(shapes):
        with code.when(least.equals(cost * len(shapes) + number) & ~count.equals(0)):
            shape()
    pad(tile.firsts, count)
    pad(tile.seconds, count)
    return count * scanner.live


class _Scan:
    """Costs are instructions for a register of rows."""

    NEVER = 1 << 40

    def __init__(
        self,
        code: Code,
        view: Any,
        uppers: Buffer,
        group: Value,
        which: Value,
        picks: Buffer,
        count: Value,
        tile: Any,
    ) -> None:
        self._code, self._centroids, self._picks, self._count = code, view.centroids, picks, count
        self._outputs, self._expansion_error = (tile.firsts, tile.seconds), tile.expansion_error
        self._norm, self._home, which = view.norm, which.equals(HOME), which.equals(MOVERS).to(I32)
        self._uppers = uppers
        self._whole = which.equals(SHOWN)
        self._first: Value = group * view.centroids.width
        self._members: Buffer = view.centroids.members[which].after(self._first)
        self._slots: Value = (view.centroids.exact.shape[0] - self._first).min(view.centroids.width)
        self.live = code.index(view.centroids.sizes[which].load(group))
        self.scores = scores = scores_of(view)
        self._depth = scores.panels.shape[1]
        self._spans: int = scores.rows.item_bytes // 4  # registers that a total takes
        # How many vectors of 16 totals fill half of the registers.
        self._room = REGISTERS * VECTOR_BYTES // 2 // (LANES * scores.rows.item_bytes)
        code.assume(~(self._depth < 1))

    def _rows(self, at: Value, count: int) -> list[Buffer]:
        picks = self._picks.after(at)
        return [self.scores.rows[picks.load(i)] for i in range(count)]

    def _slot(self, member: Value) -> Value:
        return self._first + self._code.index(member & ~INFINITE)

    def rows_cost(self) -> Value:
        items = self._depth + self.scores.header
        cost = (items + 3 & -4) * TRANSPOSING + (self.live + SIDE - 1 & -SIDE) * (
            self._depth * 2 * self._spans + FINISHING
        )
        fits = (items <= MOST_TRANSPOSED) & ((items + 4 & -4) * (self.live + SIDE) <= MOST_PACKED)
        return fits.where(cost, self.NEVER)

    def rows_in_lanes(self) -> None:
        """Transposing the rows costs a little, but then no lane is idle and none is summed with another."""
        code, scores = self._code, self.scores
        items, quads = self._depth + scores.header, (self.live + SIDE - 1) / SIDE
        packed = _room_for_quads(code, scores.rows.kind, items)
        with code.loop(0, quads) as quad:
            members = self._members.after(quad * SIDE)
            vectors = [scores.vector(self._slot(members.load(i))) for i in range(SIDE)]
            for column, live in code.padded_strips(items, 4):
                for i, values in enumerate(columns_of([each.load(column, 4, live) for each in vectors])):
                    packed[quad][column + i].store(0, values)
        if not (isinstance(scores, Differences) and isinstance(self._norm, Euclidean)):
            self._transposed(scores, packed)
            return
        expansion = Expansion(packed, _room_for_quads(code, F32, items), items)
        suits = Variable(code.constant(I1, 0))
        with code.when(~(items < EXPANDED_DIMS) & ~(self.live < EXPANDED_CENTROIDS)):
            suits.value = expansion.pack(quads)
        with code.either(suits.value) as (expanded, plain):
            with expanded:
                self._transposed(expansion, expansion.packed)
                self._expansion_error.store(0, in_lanes(expansion.error()))
            with plain:
                self._transposed(scores, packed)

    def _transposed(self, scores: Scores | Expansion, packed: Buffer) -> None:
        code, rows, header = self._code, self.scores.rows, self.scores.header
        height = min(REGISTERS // 2 // SIDE * VECTOR_BYTES // packed.item_bytes, BATCH)
        lead = lead_for(rows, height, 4 * height)
        columns = code.room(rows.kind, MOST_TRANSPOSED, height)
        with code.loop(0, self._count, height) as at:
            fetch = _Fetcher(rows, self._picks.after((at + lead).min(self._count)), height, self._home)
            for column, mask in code.masked_strips(self._depth + header, 4):
                with code.loop(0, height, min(height, LANES)) as lane:
                    fetch.some()
                    pieces = [row.load(column, 4, mask) for row in self._rows(at + lane, min(height, LANES))]
                    for i, values in enumerate(columns_of(pieces)):
                        columns[column + i].store(lane, values)
            ready, facts = scores.in_lanes(columns, height)
            least, (unranked, cutoff) = self._no_scores(height), self._no_scores(height)
            with code.when(~self._home):
                upper = gathered(self._uppers, [self._picks.after(at).load(i) for i in range(height)])
                cutoff.value = self._norm.term(upper * MARGIN).view(I32)
            with code.loop(0, (self.live + SIDE - 1) / SIDE) as quad:
                fetch.some()
                words = [partial(_word, packed[quad], i) for i in range(SIDE)]
                totals = [Variable(scores.first_total(facts, word, height)) for word in words]
                with code.loop(header, self._depth + header) as column:
                    values = ready[column].load(0, height)
                    for total, word in zip(totals, words, strict=True):
                        total.value = scores.add(total.value, word(column), values)
                found = [
                    scores.score(total.value, facts, scores.of_rows(word))
                    for total, word in zip(totals, words, strict=True)
                ]
                # Ranking costs as much as a few columns, and most quads of a rival are too far to need it.
                near = Variable(self._home)
                with code.when(~self._home):
                    best = reduce(Value.min, (score.view(I32) for score in found))
                    near.value = ~(best <= cutoff.value).mask_bits().equals(0)
                    with code.when(~near.value):
                        unranked.value = unranked.value.min(best)
                with code.when(near.value):
                    for i, score in enumerate(found):
                        self._keep(least, score, self._members.after(quad * SIDE).load(i))
            fetch.rest()
            placeless = unranked.value & (self._centroids.width * -1).to(I32)  # so it counts as two
            self._store(at, _least_two((least[0].value, least[1].value), (placeless, placeless)))

    def centroids_cost(self) -> Value:
        cost = (self._slots + PANEL - 1 & -PANEL) * (self._depth * 2 + FINISHING) + CHOOSING * REGISTER_LANES
        has_panels: Value = self._whole & ~(self._centroids.width < PANEL)
        return has_panels.where(cost, self.NEVER)

    def centroids_in_lanes(self, scores: Products) -> None:
        """A panel against one word of each row at a time."""
        code, height = self._code, min(8, self._room)
        with code.loop(0, self._count, height) as at:
            rows, coming = self._rows(at, height), self._picks.after(at + 2 * height)
            least = [self._no_scores(PANEL) for _ in rows]
            rest = code.index(0)
            if self._room >= 2 * height:  # room to use each row's word twice
                rest = self._slots + PANEL - 1 & -2 * PANEL
                with code.loop(0, rest, 2 * PANEL) as place:
                    self._score_panels(scores, [place, place + PANEL], rows, coming, least)
            with code.loop(rest, self._slots, PANEL) as place:
                self._score_panels(scores, [place], rows, coming, least)
            halves = [zip(*(registers_of(each.value) for each in two), strict=True) for two in least]
            self._store(at, fold_each([reduce(_least_two, each) for each in halves], _least_two))

    def _score_panels(
        self,
        scores: Products,
        places: list[Value],
        rows: list[Buffer],
        coming: Buffer,
        least: list[list[Variable]],
    ) -> None:
        code = self._code
        panels = [scores.panels[self._first + place >> 4] for place in places]
        totals = [
            [Variable(scores.start(scores.of_slots(self._first + at, PANEL))) for at in places] for _ in rows
        ]
        with code.loop(0, self._depth, scores.step) as first:
            scores.rows[coming.load(first >> scores.step - 1 & len(rows) - 1)].prefetch(first)
            columns = [first + i for i in range(scores.step)]
            values = [[panel.load(column * PANEL, PANEL) for column in columns] for panel in panels]
            for row, each in zip(rows, totals, strict=True):
                words = [row.load(column + scores.header) for column in columns]
                for of_panel, total in zip(values, each, strict=True):
                    total.value = scores.add_all(total.value, list(zip(words, of_panel, strict=True)))
        for row, each, two in zip(rows, totals, least, strict=True):
            for place, total in zip(places, each, strict=True):
                score = scores.score(
                    total.value, scores.of_rows(row.load), scores.of_slots(self._first + place, PANEL)
                )
                self._keep(two, score, code.counting(PANEL) + place.to(I32))

    def columns_cost(self) -> Value:
        lanes = REGISTER_LANES // self._spans
        each = ((self._depth + lanes - 1) / lanes * 9 / 4 + FOLDING) * REGISTER_LANES + FINISHING * 2
        return (self.live + PAIR - 1 & -PAIR) * each

    def columns_in_lanes(self) -> None:
        """Rows and centroids as they lie, which suits a few centroids of any width."""
        code, scores, height = self._code, self.scores, REGISTER_LANES // PAIR
        lanes = REGISTER_LANES // self._spans
        # The coming rows are fetched a line at a time, evenly through the steps of a batch.
        lines = _lines_in(scores.rows)
        steps = (self.live + PAIR - 1) / PAIR * ((self._depth + lanes - 1) / lanes)
        ahead = lead_for(scores.rows, 2 * height, BATCH - height)

        def each_row(values: list[Value]) -> Value:
            return joined([value.spread(height) for value in values])

        with code.loop(0, self._count, height) as at:
            rows, coming = self._rows(at, height), self._rows(at + ahead, height)
            scales = scores.of_rows(lambda word: joined([in_lanes([row.load(word) for row in rows])] * PAIR))
            fetched, due, least = Variable(code.index(0)), Variable(lines - 1), self._no_scores(PAIR * height)
            with code.loop(0, self.live, PAIR) as member:
                members = [self._members.after(member).load(i) for i in range(PAIR)]
                slots = [self._slot(each) for each in members]
                vectors = [scores.vector(slot) for slot in slots]
                totals = [[Variable(scores.zero(lanes)) for _ in rows] for _ in slots]
                for column, mask in code.masked_strips(self._depth, lanes):
                    values = [vector.load(column + scores.header, lanes, mask) for vector in vectors]
                    with code.when(~(due.value < 0)):
                        for row in coming:
                            row.bytes_on(fetched.value.min(scores.rows.strides[0] - 1)).prefetch(
                                code.index(0)
                            )
                        fetched.value += LINE
                        due.value -= steps
                    due.value += lines
                    for r, row in enumerate(rows):
                        piece = row.load(column + scores.header, lanes, mask)
                        for value, each in zip(values, totals, strict=True):
                            each[r].value = scores.add_columns(each[r].value, value, piece)
                whole = totals_of([total.value for each in totals for total in each])
                facts = zip(*(scores.of_slots(slot, 0) for slot in slots), strict=True)
                centroids = tuple(each_row(list(fact)) for fact in facts)
                if isinstance(scores, Products):
                    whole += scores.offset(centroids)
                self._keep(least, scores.score(whole, scales, centroids), each_row(members))
            low, high = (
                tuple(each.value.shuffled(range(first, first + height)) for each in least)
                for first in (0, height)
            )
            self._store(at, _least_two(low, high))

    def _no_scores(self, lanes: int) -> list[Variable]:
        return [Variable(self._code.constant(I32, INFINITE, lanes)) for _ in range(2)]

    def _keep(self, least: list[Variable], score: Value, place: Value) -> None:
        # The sign goes too: a score just below zero is no further from the truth for it.
        packed = score.view(I32) & (self._centroids.width * -1 & 0x7FFFFFFF).to(I32) | place
        one, two = least
        two.value = two.value.min(one.value.max(packed))
        one.value = one.value.min(packed)

    def _store(self, at: Value, least: Bundle) -> None:
        for output, scores in zip(self._outputs, least, strict=True):
            output.store(at, scores)


class _Fetcher:
    """Fetches a batch of rows, a cache line of four at a time, if that is `wanted`."""

    def __init__(self, rows: Buffer, picks: Buffer, height: int, wanted: Value) -> None:
        self._rows, self._picks, self._height, self._done = rows, picks, height, Variable(rows.code.index(0))
        self._all = wanted.where(_lines_in(rows) * height, 0)

    def some(self) -> None:
        with self._rows.code.when(self._done.value < self._all):
            self._fetch(self._done.value)
            self._done.value += 4

    def rest(self) -> None:
        with self._rows.code.loop(self._done.value, self._all, 4) as done:
            self._fetch(done)

    def _fetch(self, done: Value) -> None:
        byte = ((done & -self._height) * (LINE // self._height)).min(self._rows.strides[0] - 1)
        line, picks = self._rows.bytes_on(byte), self._picks.after(done & self._height - 1)
        for i in range(4):
            line.bytes_on(self._rows.strides[0] * self._rows.code.index(picks.load(i))).prefetch(done.like(0))


def _lines_in(rows: Buffer) -> Value:
    """The cache lines that a row is likely to touch."""
    return (rows.strides[0] + (rows.strides[0] / 4).min(LINE - 1) + LINE - 1) / LINE


def _room_for_quads(code: Code, kind: Any, items: Value) -> Buffer:
    """(quads, items and one more, SIDE): four centroids side by side."""
    room = code.room(kind, MOST_PACKED // SIDE, SIDE)
    strides = [room.strides[0] * (items + 4 & -4), *room.strides]
    return Buffer(code, room.pointer, kind, [], strides)


def _word(quad: Buffer, member: int, item: Value | int) -> Value:
    return quad[item].load(member)


def _least_two(a: Bundle, b: Bundle) -> Bundle:
    return a[0].min(b[0]), a[0].max(b[0]).min(a[1].min(b[1]))
