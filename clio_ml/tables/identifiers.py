"""Telling numbers that name a row from numbers that measure it."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array
from clio_ml.tables.numbers import is_missing
from clio_ml.tables.readers.table import Column

ROWS = 2000  # that are looked at
LONG_CODE = 9  # digits; a measure seldom has as many in every row
LEAST_REPEATS = 10  # that chance would give, for a column with none to count as unique by design
NUMBERING = "it numbers the rows"  # the weakest sign

# Ids, a data frame's index and the result of an earlier run: never features, whatever they hold.
is_label = re.compile(r"id|unnamed: \d+|cluster_index", re.IGNORECASE).fullmatch
_NAMES_A_CODE = re.compile(
    r"(.* )?(id|ids|uid|zip|zipcode|postcode|plz|sku|ean|upc|isbn|fips)( \d)?"
    r"|.* (code|key|number|no|nr)|id .*|idx|index"
).fullmatch
_MAY_NAME_A_CODE = re.compile(
    r"(.* )?(no|nr|num|code|key|row|ref|serial|account|\w*(phone|number|nummer)|tel|mobile|fax|#)"
    r"|\w{3,}[^aiou ]id"
).fullmatch
_WHOLE = re.compile(r"\+?\d+( \d+)*(\.0)?").fullmatch  # spaces and a plus as in phone numbers


def identifier_sign(name: str, column: Column, is_first: bool) -> str | None:
    """Why this column of numbers looks like ids or codes, if it does."""
    if not (cells := _whole_numbers(column)):
        return None
    digits = [re.sub(r"\.0$|\D", "", cell) for cell in cells]
    widths, distinct = set(map(len, digits)), len(set(digits)) == len(digits)
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+|#", name)).lower()
    if _NAMES_A_CODE(words) or (_MAY_NAME_A_CODE(words) and (distinct or min(widths) == max(widths) > 3)):
        return "its name and its whole numbers"
    if any(len(each) > 2 and each.startswith("0") for each in digits):
        return "its leading zeros"
    if len(cells) > 2 and LONG_CODE <= min(widths) == max(widths):
        return f"{min(widths)} digits in every row"
    if distinct and max(widths) < 16 and _is_numbering(np.array(digits, np.int64), is_first):
        return NUMBERING
    return None


def _whole_numbers(column: Column) -> list[str]:
    """The first values as text, if they are all whole and not negative."""
    if column.head is None or not (column.is_text or column.is_numeric):
        return []
    head = column.head[:ROWS].drop_null()
    if not column.is_text:
        with suppress(pa.ArrowException):  # for a fraction
            head = head.cast(pa.int64())
    cells = []
    for cell in head.cast(pa.string()).to_pylist():
        if _WHOLE(cell := cell.strip()):
            cells.append(cell)
        elif re.search(r"\d", cell) and not is_missing(cell):  # a word may be the label of a total
            return []
    return cells


def _is_numbering(values: Array, is_first: bool) -> bool:
    """For distinct values. A short count from 1 may be a measure, unless it goes on for a while."""
    count, low, span = len(values), values.min(), int(np.ptp(values)) + 1
    if count > 2 and span == count and (low >= 10_000 or (count > 5 and (is_first or low <= 1))):
        return True
    return count * count >= 2 * LEAST_REPEATS * span
