"""A text file, perhaps compressed, as runs of whole lines that can be parsed independently."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from compression import zstd
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array
from clio_client.errors import DataError, LimitError
from clio_ml.tables.readers.table import BATCH_BYTES, NOT_UTF8

MAX_LINE_BYTES = 256 << 20
# Each column of a chunk has a cost of its own, so the chunks of a wide table are several batches long.
LEAST_LINES, MOST_BATCHES = 256, 4


@dataclass(frozen=True)
class Chunk:
    data: bytes
    lines: range  # the numbers of its lines
    last: bool


def _only_member(file: BufferedReader) -> Any:
    if not file.seekable():
        raise zipfile.BadZipFile("a zip archive needs a file, not a pipe")
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it is an archive of {len(names)} files, not of one table")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method such as Deflate64
        raise zipfile.BadZipFile(f"{error}; unpack it first") from None


_UNPACKERS: dict[bytes, Callable[[BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"PK\x03\x04": _only_member,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,  # pzstd begins with a skippable frame
}


def as_utf8(file: BufferedReader, encoding: str) -> BufferedReader:
    """The file's text, unpacked and without a byte-order mark."""
    magic = file.peek(8)
    stream = next((unpack(file) for start, unpack in _UNPACKERS.items() if re.match(start, magic)), file)
    if codecs.lookup(encoding).name != "utf-8":
        stream = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
    text = file if stream is file else BufferedReader(stream)
    if text.peek(3).startswith(codecs.BOM_UTF8):
        text.read(3)
    return text


def chunks(stream: BufferedReader, name: str, quoted: bool = False) -> Iterator[Chunk]:
    """At least one chunk. With `quoted`, none ends between a pair of double quotes."""

    def read(size: int) -> bytes:
        """Usually whole lines, which then need not be cut and copied."""
        return stream.read(size) + stream.readline(size)

    data, line = read(BATCH_BYTES), 1
    if data.count(0, 0, 4096) > 4:
        raise DataError(f"{name} {NOT_UTF8}")
    size = BATCH_BYTES * min(MOST_BATCHES, 1 + LEAST_LINES // max(1, count_lines(data)))
    # A short end joins the chunk before it, so that a footer is never split.
    while len(more := read(size)) >= BATCH_BYTES:
        if cut := _cut(data, quoted):
            whole = data[:cut]
            lines = range(line, line + count_lines(whole))
            yield Chunk(whole, lines, last=False)
            line = lines.stop
        elif len(data) > MAX_LINE_BYTES:
            raise LimitError(f"{name}, line {line}: a line may have at most {MAX_LINE_BYTES >> 20} MiB")
        data = data[cut:] + more
    data += more
    yield Chunk(data, range(line, line + count_lines(data)), last=True)


def line_start(data: bytes, stop: int) -> int:
    """The position after the last line end before `stop`, or 0."""
    feed = data.rfind(b"\n", 0, stop)
    return max(feed, data.rfind(b"\r", max(feed, 0), stop)) + 1


def line_ends(data: bytes) -> Array:
    """Whether each byte is the last of a line end."""
    codes = np.frombuffer(data, np.uint8)
    ends: Array = codes == ord("\n")
    if b"\r" in data:
        ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
    return ends


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(line_ends(data)[:-1])) + bool(data)


def quotes_in(data: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(data if b'"' in data else b"", np.uint8) == ord('"'))


def _cut(data: bytes, quoted: bool) -> int:
    cut = last = line_start(data, len(data) - data.endswith(b"\r"))  # a line feed may be still to come
    inside = quoted and quotes_in(data).searchsorted(cut) % 2
    while inside:
        start = line_start(data, data.rfind(b'"', 0, cut))
        inside ^= data.count(b'"', start, cut) % 2
        cut = start
    return cut or last  # a quote that never closes is an inch mark, or an error that the parser will name
