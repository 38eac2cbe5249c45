"""Inputs whose columns have types: Parquet, Feather, data frames and arrays."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from io import BufferedReader
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq

from clio_client.contract.blocks import Block, Csr, compute_dtype
from clio_client.contract.inputs import in_place
from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.table import (
    BATCH_BYTES,
    Batch,
    Column,
    Part,
    Table,
    Wanted,
    made_up_names,
    unique_names,
)
from clio_ml.tables.streams import read_ahead

HEAD_ROWS = 4096
LEAST_ROWS = 256  # in a batch, since each of its columns has a cost
_CSR_PARTS = {"format", "data", "indices", "indptr", "shape"}


def read_parquet(file: BufferedReader, name: str, reading: Reading) -> Table:
    parquet = pq.ParquetFile(file, buffer_size=64 << 10, pre_buffer=False)
    return _arrow(
        name, parquet.schema_arrow, lambda columns, rows: parquet.iter_batches(rows, columns=columns)
    )


def read_feather(file: BufferedReader, name: str, reading: Reading) -> Table:
    """Arrow's own format, as a file or as a saved stream."""
    is_file = file.peek().startswith(b"ARROW1")

    def opened() -> Any:
        file.seek(0)
        return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)

    def batches(columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        reader = opened()
        for stored in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield from pa.table(stored).select(columns).to_batches(rows)

    return _arrow(name, opened().schema, batches)


def read_npy(file: BufferedReader, name: str, reading: Reading) -> Table:
    array = np.lib.format.open_memmap(file.name, "r")
    if array.dtype.names:
        return read_object({key: array[key] for key in array.dtype.names}, name)
    return _matrix(array[:, None] if array.ndim == 1 else array, name, array.base)


def read_npz(file: BufferedReader, name: str, reading: Reading) -> Table:
    with np.lib.npyio.NpzFile(file) as archive:
        if not archive.keys() >= _CSR_PARTS or archive["format"].astype(str) != "csr":
            raise DataError(f"{name} is not a CSR matrix saved by SciPy; save a dense array as .npy")
        return _matrix(Csr(archive["data"], archive["indices"], archive["indptr"], archive["shape"][1]), name)


def read_object(data: Any, name: str = "the table") -> Table:
    """A data frame, a dict of columns, or an array."""
    index: list[str] = []
    frame_index = None
    if hasattr(data, "iloc"):
        data, frame_index = data.to_frame() if data.ndim == 1 else data, data.index
        index = [each for each in data.index.names if each is not None and each not in data.columns]
        data = data.reset_index(index) if index else data
    elif hasattr(data, "__arrow_c_stream__"):
        data = pa.table(data)
    elif not isinstance(data, Mapping):
        return _matrix(data, name)
    items = zip(data.column_names, data.columns, strict=True) if isinstance(data, pa.Table) else data.items()
    columns = [(key, _column(key, values)) for key, values in items]
    frame = pa.table([values for _, values in columns], unique_names(key for key, _ in columns))
    table = _arrow(name, frame.schema, lambda columns, rows: frame.select(columns).to_batches(rows))
    table.labels, table.index = (*table.labels, *map(str, index)), frame_index
    return table


def _column(name: object, values: Any) -> Any:
    if np.isscalar(values) or values is None:
        raise DataError(f"column {name!r} is one value, not a list of them")
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:  # values of several types, such as a word among numbers
        return pa.array([None if each is None else str(each) for each in values], pa.string())


def _plain_type(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    kind = kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) else kind
    return pa.string() if kind in (pa.large_string(), pa.string_view(), pa.null()) else kind


def _arrow(name: str, schema: pa.Schema, batches: Callable[[list[str], int], Iterable[Any]]) -> Table:
    """`batches` gives some columns, about so many rows at a time."""
    if len(set(schema.names)) < len(schema):
        raise DataError(f"{name} has two columns of one name")
    plain = pa.schema(field.with_type(_plain_type(field.type)) for field in schema)

    def parts(wanted: Wanted) -> Iterator[Part]:
        start, types = 0, pa.schema(map(plain.field, wanted.names))
        row_bytes = 1 + head.select(wanted.names).nbytes // len(head)
        for rows in read_ahead(batches(wanted.names, max(LEAST_ROWS, BATCH_BYTES // row_bytes))):
            rows = rows if rows.schema == types else rows.select(wanted.names).cast(types)
            yield partial(Batch.of, rows, range(start, start + len(rows)), wanted)
            start += len(rows)

    head = _head(schema, batches(schema.names, LEAST_ROWS)).cast(plain)
    columns = {key: Column.of(head[key].chunk(0), len(plain)) for key in plain.names if len(head)}
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    labels = tuple(each for each in index if isinstance(each, str))
    return Table(name=name, columns=columns, parts=parts, unit="row", labels=labels)


def _head(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    taken, rows, size = [], 0, 0
    for batch in batches:
        taken.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= HEAD_ROWS or size >= BATCH_BYTES:
            break
    return pa.Table.from_batches(taken, schema).combine_chunks()


def _matrix(data: Any, name: str, mapping: Any = None) -> Table:
    values, _ = in_place(data)
    if isinstance(values, Csr):
        columns = {"features": Column(pa.string())}
    else:
        dtype = values.dtype.newbyteorder("=") if values.dtype.kind in "iuf" else compute_dtype(values.dtype)
        dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
        columns = dict.fromkeys(made_up_names(values.shape[1]), Column(pa.from_numpy_dtype(dtype)))

    def batch(rows: Any, start: int, numbers: list[int], others: list[str]) -> Batch:
        cells = {key: pa.array(rows[:, int(key[1:])].astype(rows.dtype.newbyteorder("="))) for key in others}
        taken = rows if isinstance(rows, Csr) else np.take(rows, numbers, axis=1)
        if mapping and hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)  # or the whole file would come to count as our memory
        return Batch(cells, range(start, start + len(rows)), taken)

    def parts(wanted: Wanted) -> Iterator[Part]:
        if isinstance(values, Csr) and wanted.others:
            raise DataError(f"{name} is a sparse matrix, and has no column to append or to weigh by")
        positions, start = [int(key[1:]) for key in wanted.numbers], 0
        for piece in Block(values).pieces(BATCH_BYTES):
            yield partial(batch, piece.values, start, positions, wanted.others)
            start += len(piece)

    delimiter = "," if isinstance(values, Csr) else None
    return Table(
        name=name,
        columns=columns,
        parts=parts,
        unit="row",
        named=False,
        is_matrix=True,
        item_delimiter=delimiter,
    )
