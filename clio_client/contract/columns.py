"""Columns are matched by name when both sides have names, and otherwise by position.

The labels 0, 1, 2, ... that pandas gives to columns without names are matched only by the same labels.
"""

import difflib
from collections import Counter

from clio_client.contract.blocks import Block, Csr, Names
from clio_client.errors import DataError

MOST_HINTS = 1000  # names among which one like a missing name is looked for


def are_numbered(names: Names) -> bool:
    return all(name == str(at) for at, name in enumerate(names))


def positions_of(wanted: Names | None, names: Names | None) -> list[int] | None:
    """Where each wanted column is among `names`. None if the columns can be taken as they stand."""
    if wanted is None or names is None or wanted == names:
        return None
    positions = {name: at for at, name in enumerate(names)}
    if not positions.keys() >= set(wanted) and (are_numbered(wanted) or are_numbered(names)):
        return None
    times, times_wanted = Counter(names), Counter(wanted)
    for name in wanted:
        if name not in positions:
            others = [other for other in names[:MOST_HINTS] if other not in times_wanted]
            close = difflib.get_close_matches(name, others, n=1)
            hint = f" (it has {close[0]!r:.80})" if close else ""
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
