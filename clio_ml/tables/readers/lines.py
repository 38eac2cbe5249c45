"""Formats with one row on each line: JSON Lines and libsvm. A JSON array is read likewise."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks
from clio_ml.tables.readers.table import NOT_UTF8, Batch, Column, Part, Table

type Record = dict[str, Any]
type Records = list[tuple[int, Record]]  # each with its place


def read_jsonl(file: BufferedReader, name: str, reading: Reading) -> Table:
    # Numbers stay as they were written, so that an appended one passes through.
    fraction = methodcaller("replace", ".", reading.decimal or ".")
    as_written = json.JSONDecoder(parse_float=fraction, parse_int=str, parse_constant=str)

    def only_record(line: str) -> Record:
        record = as_written.decode(line)
        return _merged(record, json.loads(line)) if _has_nested(record) else record

    if file.peek().lstrip().startswith(b"["):
        try:
            records = as_written.decode(text := file.read().decode())
            if any(map(_has_nested, records)):
                records = list(map(_merged, records, json.loads(text), strict=True))
        except (ValueError, RecursionError) as error:
            raise _refusal(name, "a JSON array of objects", error) from None
        table = _table(name, list(enumerate(records)))
        table.unit = "row"
    else:
        table = _read(file, name, only_record)
    table.typed = True
    return table


def read_libsvm(file: BufferedReader, name: str, reading: Reading) -> Table:
    table = _read(file, name, _libsvm_record)
    table.item_delimiter, table.labels, table.open_ended = " ", ("label", "qid"), False
    return table


def _has_nested(record: Any) -> bool:
    if not isinstance(record, dict):
        raise ValueError("it holds an array or a single value")
    return any(isinstance(value, list | dict) for value in record.values())


def _merged(as_written: Record, plain: Record) -> Record:
    """Numbers within a nested value must not become strings."""
    return as_written | {key: value for key, value in plain.items() if isinstance(value, list | dict)}


def _refusal(where: str, expected: str, error: Exception) -> DataError:
    return DataError(
        f"{where} {NOT_UTF8}" if isinstance(error, UnicodeError) else f"{where} is not {expected}: {error}"
    )


def _libsvm_record(line: str) -> Record | None:
    if not (rest := line.partition("#")[0].strip().replace("\t", " ")):
        return None
    record = {}
    if ":" not in rest.partition(" ")[0]:
        record["label"], _, rest = rest.partition(" ")
    if rest.startswith("qid:"):
        record["qid"], _, rest = rest[4:].partition(" ")
    return record | {"features": rest}


def _read(file: BufferedReader, name: str, parse: Callable[[str], Record | None]) -> Table:
    def records_of(chunk: Chunk) -> Records:
        records = []
        for number, line in zip(chunk.lines, chunk.data.splitlines(), strict=True):
            try:
                if line.strip() and (record := parse(line.decode())) is not None:
                    records.append((number, record))
            except (ValueError, RecursionError) as error:
                raise _refusal(
                    f"{name}, line {number}", "a JSON object, as each line must be", error
                ) from None
        return records

    rest = chunks(file, name)
    top = next(rest)
    if len(head := records_of(top)) == 1 and top.last and _is_document(head[0][1]):
        raise DataError(f"{name} is one nested JSON object; save its rows as an array of objects")
    table = _table(name, head, (partial(records_of, chunk) for chunk in rest))
    table.open_ended = not top.last
    return table


def _is_document(record: Record) -> bool:
    """Whether this holds a whole table, as an API's answer and most of pandas' layouts do."""
    values = record.values()
    has_rows = any(isinstance(each, list) and each and isinstance(each[0], list | dict) for each in values)
    return all(isinstance(each, dict | list if has_rows else dict) for each in values) and bool(record)


def _table(name: str, head: Records, rest: Iterable[Callable[[], Records]] = ()) -> Table:
    keys = dict.fromkeys(key for _, record in head for key in record)

    def batch(read: Callable[[], Records], wanted: list[str]) -> Batch:
        records = read()
        late = {
            key: line
            for line, record in reversed(records)
            for key in record.keys() - keys.keys()
            if record[key] is not None
        }
        lines = np.array([line for line, _ in records], np.int64)
        return Batch({key: _cells(records, key) for key in wanted}, lines, late=late)

    def parts(numbers: dict[str, str], others: list[str]) -> Iterator[Part]:
        return (partial(batch, read, [*numbers, *others]) for read in chain([lambda: head], rest))

    return Table(
        name=name, columns={key: Column.of(_cells(head, key), len(keys)) for key in keys}, parts=parts
    )


def _cells(records: Records, key: str) -> pa.Array:
    values = (record.get(key) for _, record in records)
    cells = [each if each is None or type(each) is str else json.dumps(each) for each in values]
    return pa.array(cells, pa.string())
