"""What a user would write in place of `clio`. Each is run as a program: NAME FILE OUT K."""

import sys
from pathlib import Path

import numpy as np
lazy import faiss
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy from sklearn import metrics
lazy from sklearn.cluster import KMeans
lazy from sklearn.datasets import load_svmlight_file


def read(path: Path) -> pl.DataFrame:
    readers = {
        ".parquet": pl.read_parquet,
        ".jsonl": pl.read_ndjson,
        ".json": pl.read_json,
        ".xlsx": pl.read_excel,
    }
    return readers.get(path.suffix, pl.read_csv)(path)


def matrix(table: pl.DataFrame) -> np.ndarray:
    if "embedding" in table:
        return table["embedding"].explode().to_numpy().reshape(len(table), -1)
    return table.drop("id").to_numpy(order="c")


def clustered(ids: object, X: np.ndarray, k: int) -> dict[str, dict[str, object]]:
    fit = KMeans(k, random_state=0).fit(X)
    return {
        "assignments": {"id": ids, "cluster_index": fit.labels_, "distance": fit.transform(X).min(axis=1)},
        "counts": {"cluster_index": range(k), "cluster_count": np.bincount(fit.labels_)},
        "centers": {f"x{at}": column for at, column in enumerate(fit.cluster_centers_.T)},
    }


def write(tables: dict[str, dict[str, object]], out: Path) -> None:
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(out / f"{name}.csv")


def with_pandas(path: Path, out: Path, k: int) -> None:
    frame = pd.read_csv(path)
    for name, columns in clustered(frame.pop("id"), np.ascontiguousarray(frame), k).items():
        pd.DataFrame(columns).to_csv(out / f"{name}.csv", index=False)


def with_polars(path: Path, out: Path, k: int) -> None:
    table = read(path)
    write(clustered(table["id"], matrix(table), k), out)


def to_workbook(path: Path, out: Path, k: int) -> None:
    table = read(path)
    pl.DataFrame(clustered(table["id"], matrix(table), k)["assignments"]).write_excel(out / "clusters.xlsx")


def with_categories(path: Path, out: Path, k: int) -> None:
    table, amounts = read(path).drop("name", "note"), pl.col(r"^x\d$")
    table = table.with_columns(amounts.fill_null(amounts.mean()))
    table = table.with_columns((amounts - amounts.mean()) / amounts.std(0)).to_dummies(["plan", "region"])
    write(clustered(table["id"], matrix(table), k), out)


def from_libsvm(path: Path, out: Path, k: int) -> None:
    X, labels = load_svmlight_file(path)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    write(clustered(labels, X, k), out)


def predict(path: Path, out: Path, k: int) -> None:
    """NumPy alone, a run of rows at a time, which spares the import of scikit-learn."""
    table, centers = read(path), pl.read_csv(path.with_name("fit") / "centers.csv").to_numpy()[:, 1:]
    X, labels, distances = table.drop("id").to_numpy(), [], []
    for rows in np.array_split(X, 1 + len(X) // 16_384):
        squares = np.square(centers).sum(axis=1) - 2 * rows @ centers.T
        labels.append(squares.argmin(axis=1))
        least = squares[np.arange(len(rows)), labels[-1]] + np.einsum("ij,ij->i", rows, rows)
        distances.append(np.sqrt(least.clip(0)))
    found = {"cluster_index": np.concatenate(labels), "distance": np.concatenate(distances)}
    write({"assignments": {"id": table["id"], **found}}, out)


def sweep(path: Path, out: Path, k: int) -> None:
    """The silhouette is of a sample of 5,000 rows among themselves; ours is of all the rows."""
    X = matrix(read(path))
    for each in range(2, k + 1):
        labels = KMeans(each, random_state=0).fit_predict(X)
        metrics.silhouette_score(X, labels, sample_size=5000, random_state=0)
        metrics.calinski_harabasz_score(X, labels)
        metrics.davies_bouldin_score(X, labels)


def with_faiss(path: Path, out: Path, k: int) -> None:
    table = pq.read_table(path)
    X = table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    fit = faiss.Kmeans(X.shape[1], k)
    fit.train(X)
    squares, labels = fit.assign(X)
    centers = pa.FixedSizeListArray.from_arrays(fit.centroids.ravel(), X.shape[1])
    tables = {
        "assignments": {"id": table["id"], "cluster_index": labels, "distance": np.sqrt(squares.clip(0))},
        "counts": {"cluster_index": range(k), "cluster_count": np.bincount(labels, minlength=k)},
        "centers": {"cluster_index": range(k), "embedding": centers},
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), out / f"{name}.parquet")


def main() -> None:
    name, path, out, k = sys.argv[1:]
    globals()[name](Path(path), Path(out), int(k))
