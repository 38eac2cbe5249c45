import csv
from pathlib import Path

import numpy as np

from clio_client.contract.blocks import Block
from clio_client.contract.inputs import in_place
from clio_ml.tables.options import Reading, Roles, taken
from clio_ml.tables.rows.input import open_input


def grouped_rows(count):
    centers = np.array([[0, 0], [10, 0], [0, 1000]])
    return centers[np.arange(count) % 3] + np.random.default_rng(0).normal(size=(count, 2))


def columns_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return {name: list(cells) for name, *cells in zip(*csv.reader(file), strict=True)}


def numbers_of(path, *names):
    columns = columns_of(path)
    return np.array([columns[name] for name in names], float).T.squeeze()


def read(source, name="t.csv", **options):
    """The features' names, their values, and the appended columns. Text or bytes become a file first."""
    if isinstance(source, str | bytes):
        Path(name).write_bytes(source.encode() if isinstance(source, str) else source)
        source = name
    origins = []
    with open_input(source, taken(Reading, options), Roles(**options)) as reader:
        values = Block(in_place(reader.blocks(origins.append))[0]).array
    appended = {
        key: [cell for origin in origins for cell in origin.appended[key].to_pylist()]
        for key in reader.appended
    }
    return reader.columns, values.tolist(), appended
