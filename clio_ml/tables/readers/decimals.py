"""A shortcut for large CSV files, most of whose time goes on short decimals.

A decimal of up to 15 digits is one correctly rounded division, so a kernel can write it straight into its
row, faster than Arrow makes a column of it. Every other cell is left to Arrow, and so is a whole chunk that
has anything but one plain row on each line.
"""

import numpy as np
import pyarrow as pa

from chimod_server.devices.cpu.jit import kernel, part
from clio_client.contract.blocks import Array
from clio_ml.tables.numbers import NotANumberError, to_numbers
from clio_ml.tables.readers.chunks import Chunk
from clio_ml.tables.readers.table import Batch

_DIGITS = 15
_TENS = np.array([10**power for power in range(_DIGITS + 1)], np.float64)
_FEED, _RETURN, _QUOTE, _SPACE, _MINUS, _ZERO = b'\n\r" -0'
_ONE = np.uint64(1)  # positions are unsigned, which spares every load a test for a negative index


@part
def _digits(data: Array, at: np.uint64, whole: int) -> tuple[np.uint64, int]:
    while np.uint8(data[at] - _ZERO) < 10:
        whole, at = whole * 10 + (data[at] - _ZERO), at + _ONE
    return at, whole


@part
def _decimal(data: Array, start: np.uint64, mark: int) -> tuple[np.uint64, float]:
    """Where the number ends, and its value; NaN unless it is a short decimal."""
    negative = data[start] == _MINUS
    first = start + np.uint64(negative)
    point, whole = _digits(data, first, 0)
    fraction = point + np.uint64(data[point] == mark)
    stop, whole = _digits(data, fraction, whole)
    if not 0 < (point - first) + (stop - fraction) <= _DIGITS:
        return stop, np.nan
    return stop, whole / _TENS[stop - fraction] * (1.0 - 2.0 * negative)


@kernel
def _scan(
    data: Array, delimiter: int, mark: int, slots: Array, values: Array, texts: Array, rest: Array
) -> int:
    """Fill `values` (rows, features) and `texts` (others, rows, 2), or return -1. `data` ends in a line feed.

    `slots` (fields, 2) has each field's place in those two, or -1. Cells that are not short decimals are NaN,
    and listed in `rest` (cells, 2), whose length is returned. A cell is given as its start and stop.
    """
    at, left = np.uint64(0), 0
    for row in range(len(values)):
        if at >= len(data):
            return -1
        for field in range(len(slots)):
            feature, text = slots[field, 0], slots[field, 1]
            start, value = at, np.nan
            if feature >= 0:
                at, value = _decimal(data, at + np.uint64(data[at] == _SPACE != delimiter), mark)
            quoted = data[start] == _QUOTE
            if quoted:
                start = at = start + _ONE
            while (quoted or data[at] != delimiter) and data[at] not in (_FEED, _RETURN, _QUOTE):
                at, value = at + _ONE, np.nan
            if feature >= 0:
                values[row, feature] = value
                if value != value:
                    rest[left, 0], rest[left, 1], left = start, at, left + 1
            if text >= 0:
                if not quoted and at > start and _SPACE in (data[start], data[at - _ONE]):
                    return -1
                texts[text, row, 0], texts[text, row, 1] = start, at
            if quoted != (data[at] == _QUOTE):
                return -1
            at += np.uint64(quoted)
            last = field == len(slots) - 1
            at += np.uint64(last and data[at] == _RETURN)
            if data[at] != (_FEED if last else delimiter):
                return -1
            at += _ONE
    return left


def parse_decimals(
    chunk: Chunk, delimiter: str, fields: int, features: list[int], others: dict[str, int], style: str
) -> Batch | None:
    mark = style or "."
    if delimiter in f"{mark}-0123456789":
        return None
    data = chunk.data if chunk.data.endswith(b"\n") else chunk.data + b"\n"
    slots = np.full((fields, 2), -1)
    for kind, positions in enumerate((features, list(others.values()))):
        slots[positions, kind] = np.arange(len(positions))
    values = np.empty((len(chunk.lines), len(features)))
    texts, rest = np.empty((len(others), len(values), 2), np.int32), np.empty((values.size, 2), np.int32)
    left = _scan(np.frombuffer(data, np.uint8), ord(delimiter), ord(mark), slots, values, texts, rest)
    if left < 0:
        return None
    if left:
        gaps, in_file_order = np.isnan(values), np.argsort(features)
        rows, columns = np.nonzero(gaps[:, in_file_order])
        try:
            values[rows, in_file_order[columns]] = to_numbers(_cells(data, rest[:left]), style)
        except NotANumberError:
            return None
        if np.isnan(values).all(axis=1).any():  # perhaps a blank row
            return None
    return Batch(
        {name: _cells(data, spans) for name, spans in zip(others, texts, strict=True)}, chunk.lines, values
    )


def _cells(data: bytes, spans: Array) -> pa.Array:
    """The cells and the gaps between them make one array over the chunk's own bytes."""
    both = pa.Array.from_buffers(pa.binary(), spans.size - 1, [None, pa.py_buffer(spans), pa.py_buffer(data)])
    return both.take(np.arange(0, spans.size, 2)).cast(pa.string())
