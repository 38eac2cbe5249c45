"""Tiles: the runs of rows that are summed in floating point. Their bounds depend on row positions alone."""

import threading
from collections.abc import Iterator

from clio_client.contract.blocks import Block, joined_blocks

TILE = 512  # rows; part of the definition of a result

type Fragment = tuple[int, Block]  # some of a tile's rows, after the position of the first


def next_tile(position: int) -> int:
    """The first position from this one on at which a tile begins."""
    return position + -position % TILE


class Tiler:
    """Makes whole tiles of blocks that begin and end anywhere, and come in any order on any thread."""

    def __init__(self, rows: int) -> None:
        self._rows = rows  # of the whole job, whose last tile may be short
        self._waiting: dict[int, dict[int, Block]] = {}  # fragments by tile and position
        self._lock = threading.Lock()

    @property
    def fragments(self) -> list[Fragment]:
        """Of the tiles that are still incomplete."""
        return [fragment for tile in self._waiting.values() for fragment in tile.items()]

    def whole_tiles(self, position: int, block: Block) -> Iterator[Block]:
        """The tiles within this block, as one run, and any that its ends complete."""
        end = position + len(block)
        first = min(next_tile(position), end)
        last = end if end == self._rows else max(end - end % TILE, first)
        if first < last:
            yield block[first - position : last - position]
        for start, stop in (position, first), (last, end):
            if start < stop and (tile := self._completed(start, block[start - position : stop - position])):
                yield tile

    def _completed(self, position: int, fragment: Block) -> Block | None:
        number = position // TILE
        with self._lock:
            parts = self._waiting.setdefault(number, {})
            parts[position] = joined_blocks([fragment])  # a copy, as the block may be in a page
            if sum(map(len, parts.values())) < min(TILE, self._rows - number * TILE):
                return None
            del self._waiting[number]
        return joined_blocks([parts[start] for start in sorted(parts)])
