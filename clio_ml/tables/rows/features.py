"""Which of a table's columns are clustered, and as what."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from clio_client.contract.columns import are_numbered
from clio_client.contract.numeric import real_numbers
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.options import EVERY_NUMBER, Roles
from clio_ml.tables.readers.table import Table
from clio_ml.tables.rows.identifiers import NUMBERING, identifier_sign, is_label
from clio_ml.tables.rows.lists import Pairs, vector_width
from clio_ml.tables.wording import listed

type Kind = Literal["number", "log", "category", "vector", "pairs"]


@dataclass(frozen=True)
class Feature:
    """A column that is clustered. As it is read, a category is one number: its place in `categories`."""

    name: str
    kind: Kind = "number"
    width: int = 1  # as it is read
    categories: tuple[str, ...] = ()

    @property
    def dims(self) -> int:
        """As it is clustered."""
        return len(self.categories) if self.kind == "category" else self.width

    @property
    def is_amount(self) -> bool:
        return self.kind in ("number", "log")


def spans(features: Sequence[Feature]) -> Iterator[tuple[Feature, slice, slice]]:
    """Each feature, with its columns in the rows as they are read and as they are clustered."""
    read = clustered = 0
    for feature in features:
        yield feature, slice(read, read + feature.width), slice(clustered, clustered + feature.dims)
        read, clustered = read + feature.width, clustered + feature.dims


def chosen_features(table: Table, roles: Roles, pairs: Pairs, appended: Collection[str]) -> list[Feature]:
    """Adds to the table's remarks the reason for a choice that may surprise."""
    named = [table.find(name) for name in roles.columns if name != EVERY_NUMBER]
    if len(set(named)) < len(named):
        raise ParamsError(f"--columns names a column twice: {listed(named)}")
    kinds: dict[str, Kind] = dict.fromkeys(map(table.find, roles.log), "log")
    for name in map(table.find, roles.categorical):
        if kinds.setdefault(name, "category") != "category":
            raise ParamsError(f"column {name!r} cannot be both --categorical and --log")
    excluded = set(map(table.find, roles.exclude))
    if both := excluded.intersection([*named, *kinds]):
        raise ParamsError(f"column {min(both)!r} is named both as a feature and by --exclude")
    names = list(dict.fromkeys([*named, *kinds]))
    if not roles.columns or EVERY_NUMBER in roles.columns:
        others = map(table.find, filter(None, [roles.id_column, roles.weight_column]))
        taken = {*table.labels, *others, *excluded, *names, *(() if roles.columns else appended)}
        free = [name for name in table.columns if name not in taken and not is_label(name)]
        found = {*names, *_default_names(table, free, roles, pairs, has_others=bool(names))}
        names = [name for name in (*table.columns, *table.partition) if name in found]
    if not names:
        raise DataError(
            f"{table.name} has no {'key:value' if roles.sparse else 'numeric'} column to cluster; it has "
            f"{listed(list(table.columns))}. Name some with --columns or --categorical, "
            "or see --delimiter and --skip-rows"
        )
    if in_path := table.partition.keys() & names:
        raise ParamsError(f"{min(in_path)!r} is a partition: it can be appended, but not clustered")
    if roles.sparse or table.item_delimiter or any(pairs.fill(table.columns[name].cells) for name in names):
        return _sparse(table, names, roles)
    return [Feature(name, kinds[name]) if name in kinds else _as_found(table, name) for name in names]


def _default_names(table: Table, free: list[str], roles: Roles, pairs: Pairs, has_others: bool) -> list[str]:
    columns = {name: table.columns[name] for name in free}
    if table.item_delimiter or table.is_matrix:
        return free
    if roles.sparse:
        return [name for name in free if any(pairs.within in cell for cell in columns[name].cells[:1])]
    vectors = [name for name in free if vector_width(columns[name])]
    if len(vectors) > 1:
        raise ParamsError(f"{table.name} has the vectors {listed(vectors)}; choose with --columns")
    if vectors and not roles.columns:
        return vectors
    numeric = [name for name in free if columns[name].is_numeric]
    first = next(iter(table.columns))
    signs = {name: sign for name in numeric if (sign := identifier_sign(name, columns[name], name == first))}
    sparse = [name for name in free if pairs.fill(columns[name].cells)]
    if len(signs) == len(numeric) and not (vectors or sparse or has_others):
        if ids := [name for name in numeric if signs[name] != NUMBERING]:
            raise DataError(
                f"{table.name} has no numbers but {listed(ids)}, which look like ids or codes; "
                "name the columns to cluster with --columns or --categorical"
            )
        return numeric
    for name, sign in signs.items():
        table.remarks.append(
            f"{table.name}: column {name!r} looks like ids or codes ({sign}), and was left out; "
            "to cluster it, name it in --columns or --categorical"
        )
    return [name for name in (*numeric, *vectors) if name not in signs] or ([] if has_others else sparse)


def _as_found(table: Table, name: str) -> Feature:
    column = table.columns[name]
    if width := vector_width(column):
        return Feature(name, "vector", width)
    where = f"{table.name}, column {name!r}"  # of whole numbers that float64 cannot tell apart
    if column.head and pa.types.is_integer(column.type):
        real_numbers(column.head.drop_null().to_numpy(), where)
    elif column.cells and all(15 < len(cell) < 300 and cell.isdecimal() for cell in column.cells):
        real_numbers(np.array(list(map(int, column.cells)), object), where)
    return Feature(name)


def _sparse(table: Table, names: list[str], roles: Roles) -> list[Feature]:
    if roles.standardize:
        raise ParamsError("sparse rows cannot be standardized: that would fill in their zeros")
    if roles.categorical or roles.log:
        raise ParamsError("--categorical and --log cannot be used with sparse columns")
    for name in names:
        if not table.columns[name].is_text:
            raise DataError(f"{table.name}, column {name!r} holds no key:value text, so it is not sparse")
    return [Feature(name, "pairs") for name in names]


def matched_features(
    expected: Sequence[Feature], table: Table, roles: Roles, pairs: Pairs, appended: Collection[str]
) -> list[Feature]:
    """The columns that stand for a model's: those that the roles name, or its own, or else by position."""
    own = tuple(feature.name for feature in expected)
    by_name = all(map(table.has, own)) or (table.named and not are_numbered(own))
    if not roles.columns and by_name:
        roles = replace(roles, columns=own)
    elif not roles.columns and len(table.columns) == len(own):
        roles = replace(roles, columns=tuple(table.columns))
    found = chosen_features(table, roles, pairs, appended)
    if found[0].kind != "pairs" and [each.width for each in found] == [each.width for each in expected]:
        return [replace(theirs, name=ours.name) for ours, theirs in zip(found, expected, strict=True)]
    if any(feature.kind in ("log", "category") for feature in expected):
        raise DataError(f"the model's columns are {listed(own)}; name those of {table.name} with --columns")
    return found
