"""Numbers as people write them: with either decimal mark, with thousands grouped, or missing."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array
from clio_client.errors import DataError

MISSING = frozenset(("", "na", "n.a.", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n", *"-?."))

# A column's style is its decimal mark, and then the other mark may group thousands. Where nothing has shown
# which is which, the style is PLAIN: a point is decimal, and a comma is refused.
PLAIN = ""
_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPERS = {PLAIN: _SPACES, ".": "," + _SPACES, ",": "." + _SPACES}
_MINUS = "\N{MINUS SIGN}"


def _digits(style: str) -> str:
    mark, whole = f"[{style or '.'}]", rf"\d+|[1-9]\d{{0,2}}(?:[{_GROUPERS[style]}]\d{{3}})+"
    if style == ".":
        whole += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    return rf"(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"


NUMBER = rf"[-+]?(?:{_digits('.')}|{_digits(',')})"
_FITS = {style: re.compile(rf"[-+{_MINUS}]?{_digits(style)}").fullmatch for style in ".,"}
# Money, percentages and accountants' negatives are not read, but their column is plainly meant as numbers.
_MONEY = "$£¥¢฿\u20a0-\u20c0"  # the range is that of currency symbols
_MEANT = re.compile(rf"[-+({_MINUS}{_MONEY}]*\s?(?:{NUMBER}|(?i:inf|infinity))\s?[-)%{_MONEY}]*").fullmatch
# So is one of numbers after a currency's code or a bound, or before a unit.
_PREFIX = (
    rf"[A-Z]{{3}}\s|(?i:usd|eur|gbp|chf|inr|jpy|cny|cad|aud|zł)\s?|(?:R[sMp]?|kr|Fr)\.?\s"
    rf"|[A-Z]{{1,2}}[{_MONEY}]\s?|[<>~≤≥]=?\s?(?=[\d.,]+(?:\s|$))"
)
_DATE_OR_RANK = r"(?i:st|nd|rd|th|[ap]m|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)$"
_UNIT = rf"(?!{_DATE_OR_RANK})[^\d\s.,:;_#-]\D{{0,15}}(?:(?<=m)[23]|(?<=/)100\D+)?"
_AMOUNT = re.compile(rf"[-+]?({_PREFIX})?[{_MONEY}]?{NUMBER}\s?(?:±\s?{NUMBER}\s?)?({_UNIT})?").fullmatch
MANY_CELLS = 12  # with three decimals each, for the point to be a decimal one
MOST_UNITS = 6  # in one column; with more, they are the words of addresses or the letters of codes
SHEET_ERROR = re.compile(r"#[A-Z][A-Z0/ _]+[!?]|#{3,}|Err:5\d\d").fullmatch  # as #DIV/0!


class NotANumberError(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def are_missing(cells: pa.Array) -> pa.Array:
    """The cells have no spaces around them."""
    return pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))


def looks_numeric(cell: str) -> bool:
    return _MEANT(cell.strip()) is not None


def meant_as_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of these cells, or of the different ones, are numbers or amounts."""
    distinct = set(cells)
    numbers = {cell for cell in distinct if _MEANT(cell) or SHEET_ERROR(cell)}
    amounts = {cell: found.groups() for cell in distinct - numbers if (found := _AMOUNT(cell))}
    if len(set(amounts.values())) <= min(MOST_UNITS, (len(cells) + 1) // 2):
        numbers |= amounts.keys()
    if len(numbers) > max(2, len(distinct) / 2):
        return True
    return bool(cells) and 2 * sum(cell in numbers for cell in cells) >= len(cells)


def rough_value(cell: str) -> float:
    """For comparing cells before their style is known. NaN if it is not a plain number."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def styles_of(
    samples: Mapping[str, Sequence[str]], usual: str | None, source: str, typed: bool
) -> dict[str, str]:
    """Each column's style, from its own cells or else from the others'. `usual` is the format's own mark.

    With `typed`, a cell may have been a true number, whose point never groups thousands.
    """
    styles, doubts = {}, {}
    for name, cells in samples.items():
        votes = 0
        for cell in cells:
            if votes >= MANY_CELLS:
                break
            if "," in cell or "." in cell:
                point, comma = bool(_FITS["."](cell)), bool(_FITS[","](cell))
                votes += point - comma
                if point and comma and (name not in doubts or (usual or ".") not in cell):
                    doubts[name] = cell
        if votes:
            styles[name] = "." if votes > 0 else ","
    shown = set(styles.values())
    if usual is None and not shown and _has_fixed_decimals(samples):
        return dict.fromkeys(samples, ".")
    for name in samples:
        doubt = doubts.get(name, "")
        if name not in styles and len(shown) == 1:
            styles[name] = min(shown)
        elif name not in styles and not doubt:
            styles[name] = PLAIN
        elif name not in styles and usual and usual in doubt and not _looks_grouped(samples[name], usual):
            styles[name] = usual
        if name not in styles or (typed and styles[name] == "," and "." in doubt):
            raise DataError(
                f"{source}, column {name!r}: {doubt!r} could have decimals or thousands; "
                "give the decimal mark with --decimal , or --decimal ."
            )
    return styles


def _has_fixed_decimals(samples: Mapping[str, Sequence[str]]) -> bool:
    """Whether every number has a point. Were they all thousands, the clusters would be the same."""
    cells = [cell for column in samples.values() for cell in column]
    return len(cells) >= MANY_CELLS and all("." in cell for cell in cells)


def _looks_grouped(cells: Sequence[str], mark: str) -> bool:
    """As 1.200 does beside 950: a program writes either 1.2 and 950, or 1.200 and 950.000."""
    padded = any(mark in cell and cell.endswith("0") for cell in cells)
    return padded and any(cell.isdecimal() and len(cell) == 3 for cell in cells)


def to_numbers(cells: pa.Array, style: str = PLAIN) -> Array:
    """Float64 with NaN for what is missing; but numbers that are all present keep their type."""
    if (pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)) and not cells.null_count:
        return np.asarray(cells.to_numpy())
    if not pa.types.is_string(cells.type):
        return _floats(cells)
    data = bytes(text_bytes(cells))
    groupers = [each for each in _GROUPERS[style] if each.encode() in data]
    with suppress(pa.ArrowInvalid):  # a cast that fails is slow, so it is not tried in vain
        if not groupers:
            return _floats(cells, style)
    text = pc.utf8_trim_whitespace(
        pc.replace_substring(cells, _MINUS, "-") if _MINUS.encode() in data else cells
    )
    text = pc.if_else(are_missing(text), None, text)
    fits = pc.match_substring_regex(text, f"^[-+]?(?:{_digits(style)}|(?i:inf|infinity))$")
    if (row := pc.index(fits, False).as_py()) >= 0:
        raise NotANumberError(row)
    for grouper in groupers:
        text = pc.replace_substring(text, grouper, "")
    return _floats(text, style)


def text_bytes(text: pa.Array) -> memoryview:
    """The cells of a string array, end to end."""
    _, offsets, data = text.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]]
    return memoryview(data or b"")[start:stop]


def _floats(cells: pa.Array, style: str = PLAIN) -> Array:
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())  # the direct cast is not correctly rounded
    if style == ",":
        cells = pc.replace_substring(cells, ",", ".")
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
