"""Telling numbers that name a row from numbers that measure it."""

import re

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array
from clio_ml.tables.readers.table import Column

ROWS = 2000  # that are looked at
LONG_CODE = 9  # digits; a measure seldom has as many in every row
LEAST_REPEATS = 10  # that chance would give, for a column with none to count as unique by design
OLDEST = 100  # a run that ends no later may be one of ages
YEARS = range(1800, 2101)
NUMBERING = "it numbers the rows"  # the weakest sign

# Ids, a data frame's index and the result of an earlier run: never features, whatever they hold.
is_label = re.compile(r"id|unnamed: \d+|cluster_index", re.IGNORECASE).fullmatch
# These match a name's words, in lower case.
_NAMES_A_CODE = re.compile(
    r"(.* )?(ids?|u?uid|identifier|pk|plz|sku|ean|upc|isbn|fips|\w{3,}(code|nummer))( \d)?"
    r"|(.* )?\w{3,}[^aiou ]id(?<!brid|grid|amid)(?<!lipid|valid)"
    r"|(?!.* of ).* (code|key|number|no|nr)|(id|zip|postal)\b.*|.* zip|idx|index|level 0"
).fullmatch
_MAY_NAME_A_CODE = re.compile(
    r"(.* )?(\w*(no|nr|number)|num|code|key|row|ref|serial|pin|#"
    r"|account|acct|customer|client|user|member|patient|employee|order|invoice)"
).fullmatch
_NAMES_A_PHONE = re.compile(r"(.* )?(\w*phone|tel\w*|mobile|cell|fax)( \d)?").fullmatch
_NAMES_A_VARIABLE = re.compile(r"[a-eu-z]\d*").fullmatch  # as x or y2, which may well be 1, 2, 3, ...
_WHOLE = re.compile(r"\+?\d+( \d+)*(\.0)?").fullmatch  # spaces and a plus as in phone numbers


def identifier_sign(name: str, column: Column, is_first: bool) -> str | None:
    """Why this column of numbers looks like ids or codes, if it does."""
    if not (cells := _whole_numbers(column)):
        return None
    digits = [re.sub(r"\.0$|\D", "", cell) for cell in cells]
    values, widths = np.array(digits, np.float64), set(map(len, digits))
    width = min(widths) if len(widths) == 1 else 0
    rising = len(values) > 2 and bool((np.diff(values) > 0).all())
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+|#", name)).lower()
    if (
        _NAMES_A_CODE(words)
        or (_MAY_NAME_A_CODE(words) and (rising or width >= 4))
        or (_NAMES_A_PHONE(words) and min(widths) >= 7)
    ):
        return "its name and its whole numbers"
    if any(len(each) > 2 and each.startswith("0") for each in digits):
        return "its leading zeros"
    if _NAMES_A_VARIABLE(name):
        return None
    is_rounded = 2 * sum(each.endswith("000") for each in digits) > len(digits)
    if width >= LONG_CODE and len(cells) > (9 if width == LONG_CODE else 2) and not is_rounded:
        return f"{width} digits in every row"
    if max(widths) < 16 and _is_numbering(values, is_first, rising):
        return NUMBERING
    return None


def _whole_numbers(column: Column) -> list[str]:
    """The first values as text, if they are all whole and not negative."""
    if column.head is None or not column.is_numeric or any(map(_is_measure, column.cells)):
        return []
    head = column.head[:ROWS].drop_null()
    if not column.is_text:
        try:
            head = head.cast(pa.int64())
        except pa.ArrowException:  # a fraction
            return []
    cells = head.cast(pa.string()).to_pylist()
    return [] if any(map(_is_measure, cells)) else list(filter(_WHOLE, map(str.strip, cells)))


def _is_measure(cell: str) -> bool:
    """A cell with no digit may be a gap, or the label of a total."""
    return not _WHOLE(cell.strip()) and any(map(str.isdigit, cell))


def _is_numbering(values: Array, is_first: bool, rising: bool) -> bool:
    """A short count from 1 may be a measure, and so may a run of ages or of years."""
    count, low, high = len(values), int(values.min()), int(values.max())
    span = high - low + 1
    if len(np.unique(values)) < count or count < 3 or (low in YEARS and high in YEARS):
        return False
    if span == count:
        return low >= 1000 or high > OLDEST or (count > 5 and low <= 1)
    if is_first and rising and 100 * span < low:  # some have since been removed
        return True
    return count * count >= 2 * LEAST_REPEATS * span
