import json

import numpy as np
import pytest

from clio_client import Model
from clio_client.errors import InputError

MODEL = Model(np.array([[0.1, 2], [3, 4]], np.float32), "cosine", notes={"columns": 'größe,"b"'})
HEADER = {"format": "clio-ml model", "version": 1, "metric": "kl", "module": "ml_kmeans", "notes": {}}


def archive(path, centers=MODEL.centers, **changes):
    with path.open("wb") as file:
        np.savez(file, centers=centers, header=json.dumps(HEADER | changes))
    return path


def test_a_model_comes_back_from_the_path_that_was_given(tmp_path):
    MODEL.save(tmp_path / "my.model")
    assert [path.name for path in tmp_path.iterdir()] == ["my.model"]
    found = Model.load(tmp_path / "my.model")
    assert (found.centers.tobytes(), found.metric, found.notes) == (
        MODEL.centers.tobytes(),
        "cosine",
        MODEL.notes,
    )


def test_a_file_keeps_columns_scaling_and_arrays(tmp_path):
    arrays = {"m": np.array(2.0), "../file": np.ones((2, 2, 2), np.float32)}
    given = {
        "columns": ["größe", "b"],
        "column_means": [1, 2],
        "column_scales": [3, 4],
        "preprocessing": {"log": "[]"},
    }
    Model(MODEL.centers, arrays=arrays, **given).save(tmp_path / "m")
    found = Model.load(tmp_path / "m")
    np.testing.assert_equal(found.input_fields(), given)
    np.testing.assert_equal(found.arrays, arrays)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": "ab"}, "2 names"),
        ({"columns": ["a"]}, "2 names"),
        ({"column_means": [1, np.nan]}, "2 finite numbers"),
        ({"column_means": [1, 2], "column_scales": [1, 0]}, "positive"),
        ({"column_scales": [1, 1]}, "need column_means"),
        ({"arrays": {"m": "two"}}, "must hold numbers"),
    ],
)
def test_fields_that_do_not_fit_the_centres_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Model(MODEL.centers, **changes)


@pytest.mark.parametrize("note", ["sales", "[1]", '{"version": 1, "sparse": true, "columns": ["pairs"]}'])
def test_only_a_dense_tables_note_is_migrated(tmp_path, note):
    found = Model.load(archive(tmp_path / "m", notes={"table": note}))
    assert (found.columns, found.notes) == (None, {"table": note})


def test_the_first_format_opens(tmp_path):
    assert Model.load(archive(tmp_path / "m")).metric == "kl"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"format": "other"}, "not a clio-ml model"),
        ({"centers": np.array([[print]], object)}, "not a clio-ml model"),
        ({"centers": np.array([[np.nan]])}, "NaN at row 0"),
        ({"centers": np.ones(3)}, "k x dims"),
        ({"notes": [1]}, "notes"),
    ],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        Model.load(archive(tmp_path / "m", **changes))


def test_damage_is_never_read_as_another_model(tmp_path):
    path = tmp_path / "m"
    MODEL.save(path)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert Model.load(path).centers.tobytes() == MODEL.centers.tobytes()
        except InputError:
            refused += 1
    assert refused > len(whole) / 6


def test_a_missing_file_or_folder_is_named(tmp_path):
    for call in (Model.load, MODEL.save):
        with pytest.raises(InputError, match="nowhere"):
            call(tmp_path / "nowhere" / "m")
