"""Formats with one row on each line: JSON Lines and libsvm."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from io import BufferedReader
from itertools import chain
from operator import methodcaller
from typing import Any

import pyarrow as pa

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks
from clio_ml.tables.readers.table import NOT_UTF8, Batch, Column, Part, Table

Record = dict[str, Any]


def read_jsonl(file: BufferedReader, name: str, reading: Reading) -> Table:
    # Numbers stay as they were written, so that an appended one passes through.
    fraction = methodcaller("replace", ".", reading.decimal or ".")
    decode = json.JSONDecoder(parse_float=fraction, parse_int=str, parse_constant=str).decode
    return replace(_read(file, name, reading, partial(_json_record, decode)), typed=True)


def read_libsvm(file: BufferedReader, name: str, reading: Reading) -> Table:
    table = _read(file, name, reading, _libsvm_record)
    table.item_delimiter, table.labels = " ", ("label", "qid")
    return table


def _json_record(decode: Callable[[str], Any], line: str) -> Record:
    record = decode(line)
    if not isinstance(record, dict):
        raise ValueError(f"it is a {type(record).__name__}")
    if "[" in line or line.count("{") > 1:  # numbers within a nested value must not become strings
        record |= {key: value for key, value in json.loads(line).items() if isinstance(value, list | dict)}
    return record


def _libsvm_record(line: str) -> Record | None:
    if not (rest := line.partition("#")[0].strip().replace("\t", " ")):
        return None
    record = {}
    if ":" not in rest.partition(" ")[0]:
        record["label"], _, rest = rest.partition(" ")
    if rest.startswith("qid:"):
        record["qid"], _, rest = rest[4:].partition(" ")
    return record | {"features": rest}


def _read(file: BufferedReader, name: str, reading: Reading, parse: Callable[[str], Record | None]) -> Table:
    def records_of(chunk: Chunk) -> dict[int, Record]:
        records = {}
        for number, line in zip(chunk.lines, chunk.data.splitlines(), strict=True):
            try:
                if line.strip() and (record := parse(line.decode())) is not None:
                    records[number] = record
            except UnicodeError:
                raise DataError(f"{name}, line {number} {NOT_UTF8}") from None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise DataError(
                    f"{name}, line {number} is not a JSON object, as each line must be: {reason}"
                ) from None
        return records

    def batch(chunk: Chunk, wanted: list[str]) -> Batch:
        records = head if chunk is top else records_of(chunk)
        return Batch({key: pa.array(_cells(records, key), pa.string()) for key in wanted}, list(records))

    def parts(features: list[str], others: list[str], styles: dict[str, str]) -> Iterator[Part]:
        return (partial(batch, chunk, features + others) for chunk in chain([top], rest))

    rest = chunks(file, name, reading.encoding)
    head = records_of(top := next(rest))
    keys = dict.fromkeys(chain.from_iterable(head.values()))
    columns = {key: Column.of_text(_cells(head, key), len(keys)) for key in keys}
    return Table(name=name, columns=columns, parts=parts)


def _cells(records: dict[int, Record], key: str) -> list[str | None]:
    values = (record.get(key) for record in records.values())
    return [each if each is None or type(each) is str else json.dumps(each) for each in values]
