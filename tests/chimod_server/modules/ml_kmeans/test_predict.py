"""A prediction gives the oracle's bits, whether it is small enough to go without a filter or not."""

import numpy as np
import pytest

import clio_ml as cm
from chimod_server.modules.ml_kmeans import nearest_labels
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, rows_of


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    rows, k = CASES[name][:2]
    model = cm.Model(rows[::-1][:k])
    found, (labels, squares) = cm.predict(model, rows), oracle.nearest(rows, model.centers)
    assert found.labels.tolist() == nearest_labels(model, rows).tolist() == labels.tolist()
    assert found.distances.tobytes() == np.sqrt(squares).tobytes()


def test_cityblock():
    rows = rows_of("ties", 200, 11)
    table = np.abs(rows[:, None] - rows[:21]).sum(axis=2)  # small whole numbers, so exact in any order
    found = cm.predict(cm.Model(rows[:21], "cityblock"), rows)
    assert found.labels.tolist() == table.argmin(axis=1).tolist()
    assert found.distances.tolist() == table.min(axis=1).tolist()
