"""Checking rows as they arrive, and finding their `RowsInfo`."""

from dataclasses import replace
from functools import reduce

from chimod_server.devices.cpu.team import ALONE, Team
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import validate
from clio_client.contract.blocks import Block, Csr, is_narrow
from clio_client.errors import DataError

VALUE_SECONDS = 1.5e-10  # to check one value


def describe(block: Block, first_row: int = 0, team: Team = ALONE) -> RowsInfo:
    """Refuses a block with a bad value, and names the first. Rows count from `first_row`."""
    info = validate(block, first_row, team)
    if isinstance(block.values, Csr):
        return replace(info, fixed_width=block.values.fixed_width)
    if is_narrow(block.values.dtype):
        info = replace(info, stored_as=block.values.dtype)
    return info if block.columns is None else replace(info, columns=block.columns)


def described(source: Source, resources: Resources, first_row: int) -> Steps[RowsInfo]:
    """The same for all the rows of a source, whose own `info` need only give their number and width."""
    parts: list[RowsInfo] = []
    faults: dict[int, DataError] = {}

    def look(block: Block, start: int, team: Team) -> None:
        try:
            parts.append(describe(block, first_row + start, team))
        except DataError as error:
            faults[start] = error  # the first bad row is the one reported, whichever thread met it

    info = source.info
    row_values = info.dims if info.nonzeros is None else 1 + info.nonzeros / info.rows
    yield from Shard(source, resources).scan_in_team(look, row_values * VALUE_SECONDS)
    if faults:
        raise faults[min(faults)]
    return reduce(RowsInfo.followed_by, parts)
