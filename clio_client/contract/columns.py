"""Columns are matched by name when both sides have names, and otherwise by position."""

import difflib
from collections import Counter

from clio_client.contract.blocks import Block, Csr, Names
from clio_client.errors import DataError


def positions_of(wanted: Names | None, names: Names | None) -> list[int] | None:
    """Where each wanted column is among `names`. None if the columns can be taken as they stand."""
    if wanted is None or names is None or wanted == names:
        return None
    positions, times, times_wanted = (
        {name: at for at, name in enumerate(names)},
        Counter(names),
        Counter(wanted),
    )
    for name in wanted:
        if name not in positions:
            others = [other for other in names[:1000] if other not in times_wanted]
            hint = "".join(
                f" (it has {close!r:.80})" for close in difflib.get_close_matches(name, others, n=1)
            )
            raise DataError(
                f"the data has no column {name!r:.80}{hint}; columns are matched by name, "
                "so rename them, or pass a plain array to match by position"
            )
        if times[name] > 1 or times_wanted[name] > 1:
            raise DataError(f"several columns are named {name!r:.80}, so they cannot be matched by name")
    return [positions[name] for name in wanted]


def in_order(block: Block, wanted: Names | None) -> Block:
    """The block's wanted columns."""
    positions = positions_of(wanted, block.columns)
    if positions is None:
        return block
    assert not isinstance(block.values, Csr)
    return Block(block.values.take(positions, axis=1), block.weights, wanted)
