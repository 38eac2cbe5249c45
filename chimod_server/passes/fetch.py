"""`Rows.fetch` for rows that can only be reached by a task."""

from dataclasses import dataclass

import numpy as np

from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

type Found = list[tuple[Array, Array]]  # from each shard: places among the positions, and their rows


def fetched(rows: Rows, positions: Array) -> Steps[Array]:
    found = yield from rows.run(_Fetch(positions))
    if len(found) == 1:
        return found[0][1]
    out = np.empty((len(positions), rows.info.dims), rows.info.dtype)
    for places, values in found:
        out[places] = values
    return out


@dataclass(frozen=True)
class _Fetch:
    positions: Array

    def run(self, shard: Shard) -> Steps[Found]:
        local = self.positions - shard.first_row
        places = np.flatnonzero((local >= 0) & (local < shard.info.rows))
        return [(places, (yield from shard.fetch(local[places])))]

    def merge(self, first: Found, second: Found) -> Found:
        return first + second
