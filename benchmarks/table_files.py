"""The files on which `tables` times the command. Each has a column `id`."""

import gzip
import shutil
from collections.abc import Callable
from compression import zstd
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from benchmarks.workloads import blobs

SHARDS, SHARD_ROWS, WIDTH, TOPICS = 8, 81_500, 384, 5000


def numbers(rows: int, dims: int = 16) -> pl.DataFrame:
    """Overlapping blobs, to six decimals."""
    rng, run = np.random.default_rng(1), blobs(min(rows, 100_000), dims, 12)
    values = np.resize(run, (rows, dims)) + rng.normal(0, 0.3, (rows, dims))
    table = pl.from_numpy(values.round(6), [f"x{at}" for at in range(dims)], orient="row")
    return table.insert_column(0, pl.Series("id", rng.integers(10**7, size=rows)))


def customers(rows: int) -> pl.DataFrame:
    """Amounts with gaps, categories, and free text with commas, quotes and line breaks."""
    rng, amounts = np.random.default_rng(3), numbers(rows, 5)
    words = np.array(["good", "late,", "fine", 'said "no"', "price", "again", "would order", "thanks\n"])
    notes = pl.Series([" ".join(rng.choice(words, rng.integers(12))) for _ in range(5000)])
    return amounts.with_columns(
        pl.when(pl.Series(rng.random(rows) > 0.02)).then(pl.col("x0")),
        name=pl.format("Customer {}", "id"),
        plan=pl.Series(["free", "basic", "gold"]).gather(rng.integers(3, size=rows)),
        region=pl.Series([f"Region {at}" for at in range(12)]).gather(rng.integers(12, size=rows)),
        note=notes.gather(rng.integers(len(notes), size=rows)),
    )


def embeddings(folder: Path) -> None:
    """Parquet shards of unit vectors: overlapping topics of unequal sizes, with a falling spectrum."""
    folder.mkdir()
    rng = np.random.default_rng(2)
    basis = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0] / np.sqrt(np.arange(WIDTH)[:, None] + 10)
    topics, sizes = rng.standard_normal((TOPICS, WIDTH), np.float32), rng.lognormal(size=TOPICS)
    for shard in range(SHARDS):
        rows = rng.standard_normal((SHARD_ROWS, WIDTH), np.float32)
        rows += topics[rng.choice(TOPICS, SHARD_ROWS, p=sizes / sizes.sum())]
        rows = rows @ basis.astype(np.float32)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        table = pl.DataFrame({"id": np.arange(SHARD_ROWS) + shard * SHARD_ROWS, "embedding": rows})
        table.write_parquet(folder / f"part-{shard}.parquet", use_pyarrow=True, compression="snappy")


def json_vectors(path: Path) -> None:
    table = numbers(25_000, WIDTH)
    table.select("id", embedding=pl.concat_list(pl.exclude("id"))).write_ndjson(path)


def documents(path: Path) -> None:
    rng, rows, words, length = np.random.default_rng(4), 100_000, 20_000, 60
    keys = (rng.zipf(1.3, (rows, length)) + rng.integers(12, size=(rows, 1)) * 1500) % words
    at = np.repeat(np.arange(rows, dtype=np.int32), length), keys.ravel().astype(np.int32)
    counts = scipy.sparse.csr_array((np.ones(keys.size), at))
    dump_svmlight_file(counts.log1p(), np.arange(rows), str(path))


def packed(path: Path) -> None:
    with (
        file_of(path.parent, path.stem).open("rb") as plain,
        gzip.open(path, "wb", 6) if path.suffix == ".gz" else zstd.open(path, "wb") as file,
    ):
        shutil.copyfileobj(plain, file)


MAKERS: dict[str, Callable[[Path], object]] = {
    "small.csv": lambda path: numbers(1000).write_csv(path),
    "sweep.csv": lambda path: numbers(20_000).write_csv(path),
    "medium.csv": lambda path: numbers(1_000_000).write_csv(path),
    "large.csv": lambda path: numbers(6_300_000).write_csv(path),
    "wide.csv": lambda path: numbers(1000, 10_000).write_csv(path),
    "customers.csv": lambda path: customers(1_000_000).write_csv(path),
    "medium.csv.gz": packed,
    "medium.csv.zst": packed,
    "medium.parquet": lambda path: numbers(2_000_000).write_parquet(path),
    "medium.jsonl": lambda path: numbers(500_000).write_ndjson(path),
    "medium.json": lambda path: numbers(500_000).write_json(path),
    "vectors.jsonl": json_vectors,
    "book.xlsx": lambda path: numbers(50_000).write_excel(path),
    "documents.svm": documents,
    "embeddings": embeddings,
}


def file_of(folder: Path, name: str) -> Path:
    if not (path := folder / name).exists():
        MAKERS[name](path)
    return path
