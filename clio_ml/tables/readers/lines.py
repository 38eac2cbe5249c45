"""Formats with one row on each line: JSON Lines and libsvm. A JSON array is read likewise."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedReader, BytesIO
from itertools import chain
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.json as arrow_json

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks
from clio_ml.tables.readers.table import BATCH_BYTES, NOT_UTF8, Batch, Column, Part, Table, Wanted

type Record = dict[str, Any]
type Records = dict[int, Record]  # by place
type QuickReader = Callable[[Chunk], Batch | None]

_IS_STRUCTURE = bytes(code in b'[]{},"' for code in range(256))
_STEPS = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)  # in depth
_WIDENED = {pa.int64(): pa.float64(), pa.list_(pa.int64()): pa.list_(pa.float64())}
_AS_WRITTEN = pa.string(), pa.int64(), pa.bool_(), pa.null()  # types that give a value's text back


def read_jsonl(file: BufferedReader, name: str, reading: Reading) -> Table:
    # Numbers stay as they were written, so that an appended one passes through.
    fraction = methodcaller("replace", ".", reading.decimal) if reading.decimal == "," else str
    as_written = json.JSONDecoder(parse_float=fraction, parse_int=str, parse_constant=str)

    def only_record(line: str) -> Record:
        record = as_written.decode(line)
        return _merged(record, json.loads(line)) if _has_nested(record) else record

    if file.peek().lstrip().startswith(b"["):
        table = _read(BufferedReader(_as_lines(file, name)), name, "item", only_record, _arrow_reader)
        table.unit, table.numbered = "row", lambda places: np.asarray(places) - 1
    else:
        table = _read(file, name, "line", only_record, _arrow_reader)
    table.typed = True
    return table


def read_libsvm(file: BufferedReader, name: str, reading: Reading) -> Table:
    table = _read(file, name, "line", _libsvm_record, lambda top, wanted: None)
    table.item_delimiter, table.labels, table.open_ended = " ", ("label", "qid"), False
    return table


def _read(
    file: BufferedReader,
    name: str,
    unit: str,
    parse: Callable[[str], Record | None],
    quick_reader: Callable[[Chunk, Wanted], QuickReader | None],
) -> Table:
    """`parse` takes one line. It reads the first chunk, and any other that the quick reader cannot."""

    def records_of(chunk: Chunk) -> Records:
        records = {}
        for number, line in zip(chunk.lines, chunk.data.splitlines(), strict=True):
            try:
                if line.strip() and (record := parse(line.decode())) is not None:
                    records[number] = record
            except UnicodeError:
                raise DataError(f"{name}, {unit} {number} {NOT_UTF8}") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{name}, {unit} {number} is not a JSON object: {error}") from None
        return records

    def batch(chunk: Chunk, wanted: Wanted, quick: QuickReader | None) -> Batch:
        if quick and (found := quick(chunk)):
            return found
        records = head if chunk is top else records_of(chunk)
        late = {
            key: line
            for line, record in reversed(records.items())
            for key in record.keys() - keys.keys()
            if record[key] is not None
        }
        cells = {key: _cells(records, key) for key in wanted.names}
        return Batch(cells, np.fromiter(records, np.int64), late=late)

    def parts(wanted: Wanted) -> Iterator[Part]:
        quick = None if top.last else quick_reader(top, wanted)
        return (partial(batch, chunk, wanted, quick) for chunk in chain([top], rest))

    rest = chunks(file, name)
    head = records_of(top := next(rest))
    if len(head) == 1 and top.last and _is_document(*head.values()):
        raise DataError(f"{name} is one nested JSON object; save its rows as an array of objects")
    keys = dict.fromkeys(key for record in head.values() for key in record)
    columns = {key: Column.of(_cells(head, key), len(keys)) for key in keys}
    return Table(name=name, columns=columns, parts=parts, open_ended=not top.last)


def _as_lines(array: BufferedReader, name: str) -> BytesIO:
    """The items of a JSON array, one on each line."""
    lines, depth, quoted = BytesIO(), 0, False
    while data := array.read(BATCH_BYTES):
        while data.endswith(b"\\") and (escaped := array.read(1)):
            data += escaped
        plain = re.sub(rb"(?s)\\.", b"__", data) if b"\\" in data else data
        at = np.flatnonzero(np.frombuffer(plain.translate(_IS_STRUCTURE), bool))
        text = np.frombuffer(bytearray(data.replace(b"\n", b" ").replace(b"\r", b" ")), np.uint8)
        inside = np.logical_xor.accumulate(np.append(quoted, text[at] == ord('"')))
        at, quoted = at[~inside[1:]], inside[-1]
        depths = np.cumsum(np.append(depth, _STEPS[text[at]]))
        text[at[(depths[1:] == 1) & (text[at] == ord(","))]] = ord("\n")
        text[at[depths[:-1] + depths[1:] == 1]] = ord(" ")  # the array's own brackets
        lines.write(text.data)
        depth = depths[-1]
    if depth or quoted:
        raise DataError(f"{name} is not a JSON array of objects: a bracket or a quote is not closed")
    lines.seek(0)
    return lines


def _libsvm_record(line: str) -> Record | None:
    if not (rest := line.partition("#")[0].strip().replace("\t", " ")):
        return None
    record = {}
    if ":" not in rest.partition(" ")[0]:
        record["label"], _, rest = rest.partition(" ")
    if rest.startswith("qid:"):
        record["qid"], _, rest = rest[4:].partition(" ")
    return record | {"features": rest}


def _has_nested(record: Any) -> bool:
    if not isinstance(record, dict):
        raise ValueError("it holds an array or a single value")
    return not {list, dict}.isdisjoint(map(type, record.values()))


def _merged(as_written: Record, plain: Record) -> Record:
    """Numbers within a nested value must not become strings."""
    return as_written | {key: value for key, value in plain.items() if isinstance(value, list | dict)}


def _is_document(record: Record) -> bool:
    """Whether this holds a whole table, as an API's answer and most of pandas' layouts do."""
    values = record.values()
    has_rows = any(isinstance(each, list) and each and isinstance(each[0], list | dict) for each in values)
    return all(isinstance(each, dict | list if has_rows else dict) for each in values) and bool(record)


def _cells(records: Records, key: str) -> pa.Array:
    values = [record.get(key) for record in records.values()]
    cells = [each if each is None or type(each) is str else json.dumps(each) for each in values]
    return pa.array(cells, pa.string())


def _arrow_reader(top: Chunk, wanted: Wanted) -> QuickReader | None:
    """For chunks with only the keys and types of the first one. None if Arrow would change a value."""

    def read(chunk: Chunk) -> Batch | None:
        with suppress(pa.ArrowException):
            reading = arrow_json.ReadOptions(use_threads=False, block_size=len(chunk.data) + 1)
            parsing = arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior="error")
            table = arrow_json.read_json(pa.py_buffer(chunk.data), reading, parsing).select(wanted.names)
            table.validate(full=True)  # that its text is UTF-8
            if len(table) == len(chunk.lines):
                batch = Batch.of(table.combine_chunks().to_batches()[0], chunk.lines, wanted)
                batch.cells.update({key: batch.cells[key].cast(pa.string()) for key in wanted.others})
                return batch
        return None

    with suppress(pa.ArrowException, OverflowError, ValueError):
        records = [json.loads(line) for line in top.data.splitlines() if line.strip()]
        types = {field.name: field.type for field in pa.infer_type(records)}
        for key in {*wanted.numbers, *wanted.lists}.intersection(types).difference(wanted.others):
            types[key] = _WIDENED.get(types[key], types[key])
        if all(types.get(key) in _AS_WRITTEN for key in wanted.others) and types.keys() >= set(wanted.names):
            return read
    return None
