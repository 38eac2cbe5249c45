import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import silhouette_score

import clio_ml as cm
from clio_client.errors import ParamsError
from clio_ml.tables.options import LABEL_SCORES
from clio_ml.tables.readers import chunks
from clio_ml.tables.writers import output
from tests import oracle
from tests.clio_ml.tables.files import columns_of, grouped_rows, numbers_of

START = "--k 3 --init first --iters 5"


def test_the_tables_are_the_oracles(clio, points):
    summary = json.loads(clio(f"kmeans points.csv {START} --append name --out out --json"))
    expected = oracle.fit(points, points[:3], 5)
    assignments = columns_of("out/assignments.csv")
    assert list(assignments) == ["name", "cluster_index", "distance"]
    assert assignments["name"] == [f"p{at}" for at in range(60)]
    assert (numbers_of("out/assignments.csv", "cluster_index") == expected.labels).all()
    assert (numbers_of("out/assignments.csv", "distance") == expected.distances).all()
    assert (numbers_of("out/centers.csv", "x", "y") == expected.centers).all()
    assert columns_of("out/counts.csv") == {"cluster_index": ["0", "1", "2"], "cluster_count": ["20"] * 3}
    assert (summary["columns"], summary["left_out"]) == (["x", "y"], ["remark"])
    assert summary["objective"] == expected.objective


def test_the_defaults_are_the_best_answer(clio, points):
    printed = clio("kmeans points.csv --k 3 --seed 4 --out out --plot out/p.png")
    best = cm.fit_kmeans(points, k=3, seed=4)
    assert (numbers_of("out/centers.csv", "x", "y") == best.centers).all()
    assert "Columns used: x, y\nColumns left out: name, remark\n60 rows in 3 clusters" in printed
    assert Path("out/p.png").read_bytes().startswith(b"\x89PNG")


def test_standardized_centres_are_in_the_inputs_units_and_predict_reuses_the_scaling(clio, points):
    clio(f"kmeans points.csv {START} --standardize --out fit --save-model m.model")
    scaled = (points - points.mean(axis=0)) / points.std(axis=0)
    expected = oracle.fit(scaled, scaled[:3], 5)
    assert np.allclose(numbers_of("fit/assignments.csv", "distance"), expected.distances)
    means = [points[expected.labels == label].mean(axis=0) for label in range(3)]
    assert np.allclose(numbers_of("fit/centers.csv", "x", "y"), means)

    pd.DataFrame({"Y": points[:7, 1], "other": 5, "X": points[:7, 0]}).to_parquet("new.parquet")
    clio("predict new.parquet --model m.model --out new")
    first = {name: cells[:7] for name, cells in columns_of("fit/assignments.csv").items()}
    assert columns_of("new/assignments.csv") == first
    Path("short.csv").write_text("x\n1\n")
    assert "no column 'y'" in clio("predict short.csv --model m.model --out short", 2)

    clio("kmeans points.csv --init-centers fit/centers.csv --standardize --out again")
    assert columns_of("again/assignments.csv") == columns_of("fit/assignments.csv")


def test_a_model_from_a_later_release_is_refused(clio, points):
    cm.Model(points[:2], notes={"table": '{"version": 3}'}).save("m.model")
    assert "version 3" in clio("predict points.csv --model m.model --out out", 2)


def test_missing_values_and_weights(clio):
    Path("t.csv").write_text("n,x,c,w\na,1,7,1\nb,NA,7,1\nc,5,7,3\n")
    assert "Dropped 1 row " in clio(
        "kmeans t.csv --k 1 --missing drop --weight-column w --append n --out drop"
    )
    assert columns_of("drop/assignments.csv") == {
        "n": ["a", "b", "c"],
        "cluster_index": ["0", "", "0"],
        "distance": ["3", "", "1"],
    }
    assert columns_of("drop/centers.csv") == {"cluster_index": ["0"], "x": ["4"], "c": ["7"]}
    assert "Filled 1 missing value " in clio(
        "kmeans t.csv --k 1 --missing mean --columns x,c --standardize -o mean"
    )
    assert np.allclose(numbers_of("mean/assignments.csv", "distance"), [1.5**0.5, 0, 1.5**0.5])
    Path("t.csv").write_text("x,w\n1,1\n2,-1\n")
    assert "line 3, column 'w'" in clio("kmeans t.csv --k 1 --weight-column w --out out", 2)


def test_appended_text_is_untouched_but_for_formulas_in_csv(clio):
    cells = ["007", "1E5", "-3", "-1,5", "-", "", 'a "b"\nc', " pad ", "=1+1", "+A1", "-x", "@a", "\t=1"]
    frame = pd.DataFrame({"=name": cells, "distance": "far", "x": range(len(cells))})
    frame.to_csv("t.csv", index=False, quoting=1)
    clio("kmeans t.csv --k 2 --append =name,distance --out csv")
    written = columns_of("csv/assignments.csv")
    assert written["'=name"] == cells[:8] + [f"'{cell}" for cell in cells[8:]]
    assert written["input_distance"][0] == "far"
    clio("kmeans t.csv --k 2 --append =name --out parquet --format parquet")
    assert pq.read_table("parquet/assignments.parquet")["=name"].to_pylist() == cells


def test_chunks_formats_and_memory_do_not_change_the_tables(clio, monkeypatch):
    frame = pd.DataFrame(grouped_rows(90_000).round(4), columns=["x", "y"]).rename_axis("row").reset_index()
    frame.loc[::7, "x"] = None
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet", row_group_size=7000)
    flags = f"{START} --append row --standardize --missing mean"
    clio(f"kmeans t.parquet {flags} --out whole")
    monkeypatch.setattr(chunks, "BATCH_BYTES", 100_000)
    clio(f"kmeans t.csv {flags} --out parts --memory 4MiB --save-model m.model")
    clio("predict t.csv --model m.model --missing mean --append row --out new")
    assert len({Path(out, "assignments.csv").read_bytes() for out in ("whole", "parts", "new")}) == 1


def test_outputs_are_replaced_only_by_force_and_only_whole(clio, points, monkeypatch):
    clio("kmeans points.csv --k 2 --out out")
    before = {name: Path("out", name).read_bytes() for name in os.listdir("out")}
    assert "--force" in clio("kmeans points.csv --k 3 --out out", 2)
    with monkeypatch.context() as patch:
        write = output.write_csv

        def full_disk(file, schema, tables):
            write(file, schema, tables)
            if "x" in schema.names:
                raise OSError(28, "No space left on device")

        patch.setattr(output, "write_csv", full_disk)
        assert "No space" in clio("kmeans points.csv --k 3 --out out --force", 2)
        assert "No space" in clio("kmeans points.csv --k 3 --out new/deeper", 2)
    assert {name: Path("out", name).read_bytes() for name in os.listdir("out")} == before
    assert not Path("new").exists()
    clio("kmeans points.csv --k 3 --out out --force")
    assert len(columns_of("out/counts.csv")["cluster_index"]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--k 0", "k must be"),
        ("--k 99", "60"),
        ("--k two", "invalid int"),
        ("--metric manhattan", "cityblock"),
        ("--columns x,yy", "did you mean 'y'"),
        ("--columns x,remark", "line 2, column 'remark'"),
        ("--init first --init-rows 1,2", "one start"),
        ("--start-ids p1", "--id-column"),
        ("--id-column name --start-ids p1,q2", "'q2' is unknown"),
        ("--id-column remark --start-ids note", "ambiguous"),
        ("--id-column name --start-ids p1,p2 --k 3", "2 start ids, but k is 3"),
        ("--dataset events", "not both"),
        ("--save-model points.csv --force", "is the input"),
        ("--plot p.pdf", "PNG"),
        ("--plot points.csv/p.png", "cannot write"),
        ("--memory lots", "not a size"),
        ("--encoding klingon", "no encoding"),
        ("--partitions a=1", "--partitions"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(clio, points, flags, message):
    assert message in clio(f"kmeans points.csv --out out {flags}", 2)
    assert os.listdir() == ["points.csv"]


def test_choose_k_needs_several(points):
    with pytest.raises(ParamsError, match="k must list"):
        cm.choose_k("points.csv", 3)


def test_choose_k(clio, points):
    found = json.loads(clio("choose-k points.csv --k 1-2,4-3,99 --standardize --seed 1 --json --plot k.png"))
    assert [score["k"] for score in found["scores"]] == [1, 2, 3, 4]
    assert found["best_k"] == 3
    assert found["scores"][0] == {"k": 1, "objective": pytest.approx(120)} | dict.fromkeys(LABEL_SCORES)
    scaled = (points - points.mean(axis=0)) / points.std(axis=0)
    assert found["scores"][2]["silhouette"] == pytest.approx(silhouette_score(scaled, np.arange(60) % 3))
    assert Path("k.png").stat().st_size
    assert "best bic is at k = 3" in clio(
        "choose-k points.csv --k 2-3 --criterion bic --covariance diag --seed 1"
    )


def test_a_private_file_stays_private_when_it_is_replaced(clio, points):
    command, paths = "kmeans points.csv --k 2 --out out --save-model m --force", ("m", "out/assignments.csv")
    clio(command)
    for path in paths:
        os.chmod(path, 0o600)
    clio(command)
    clio("update points.csv --model m")
    assert [os.stat(path).st_mode & 0o777 for path in paths] == [0o600] * 2


def test_medoids_are_counted_with_the_dropped_rows():
    found = cm.fit_table({"x": [None, 1, 2, 3.5, None, 70, 71, 73]}, 2, method="kmedoids", missing="drop")
    assert sorted(found.summary["medoids"]) == [2, 6]


def test_silhouette_of_a_column_or_of_a_fit(clio, points):
    frame = pd.DataFrame(points, columns=["x", "y"]).assign(group=np.arange(60) % 3)
    frame.loc[7, "x"] = None
    frame.to_csv("t.csv", index=False)
    expected = pytest.approx(silhouette_score(np.delete(points, 7, 0), frame["group"].drop(7)))
    clio(f"kmeans t.csv {START} --exclude group --missing drop --out out")
    for flags in ("--labels group", "--assignments out/assignments.csv --exclude group"):
        assert json.loads(clio(f"silhouette t.csv {flags} --missing drop --json"))["silhouette"] == expected
    assert "the fit's flags" in clio(f"silhouette t.csv {flags} --missing drop --standardize", 2)
    assert "Silhouette 0." in clio("silhouette t.csv --labels group --missing mean")
    assert "59 rows, but the table has 60" in clio(f"silhouette t.csv {flags} --missing mean", 2)


def test_a_sparse_model_takes_other_keys(clio):
    Path("t.svm").write_text("1 0:1 200:1\n1 0:3\n2 1:9\n")
    clio("kmeans t.svm --init-rows 0,2 --out fit --save-model m.model --plot p.png")
    assert columns_of("fit/centers.csv")["features"] == ["0:2 200:0.5", "1:9"]
    Path("new.svm").write_text("0 1:9 300:4\n")
    clio("predict new.svm --model m.model --out new")
    assert columns_of("new/assignments.csv") == {"cluster_index": ["1"], "distance": ["4"]}


def test_fit_table_gives_frames_for_a_frame(points):
    frame = pd.DataFrame(points.astype(np.float32), columns=["x", "y"], index=range(100, 160)).assign(n="a")
    found = cm.fit_table(frame, init_centroids=frame[["y", "x"]][:3], iters=5, append=["n"])
    expected = oracle.fit(points.astype(np.float32), points[:3].astype(np.float32), 5)
    assert (found.centers[["x", "y"]].to_numpy() == expected.centers).all()
    assert list(found.assignments.index) == list(frame.index)
    assert cm.predict_table(found, frame, append="n").assignments.equals(found.assignments)
    assert not [name for name in os.listdir() if name != "points.csv"]
    with pytest.raises(ValueError, match="did you mean 'standardize'"):
        cm.fit_table(frame, 3, standardise=True)


@pytest.mark.parametrize("method", ["bisecting", "kmedoids"])
def test_other_methods(clio, points, method):
    summary = json.loads(clio(f"{method} points.csv --k 3 --seed 1 --out out --plot p.png --json"))
    assert summary["counts"] == [20, 20, 20]
    if method == "kmedoids":
        assert (numbers_of("out/centers.csv", "x", "y") == points[summary["medoids"]]).all()


@pytest.mark.parametrize("method", ["mixture", "fuzzy"])
def test_soft_methods_write_memberships(clio, points, method):
    clio(f"{method} points.csv --k 3 --out out --save-model m")
    clio("predict points.csv --model m --out new")
    found = pd.read_csv("out/assignments.csv")
    assert (found.filter(like="membership_") == cm.predict(cm.Model.load("m"), points).memberships).all(
        axis=None
    )
    assert ("log_density" in found) == (method == "mixture")
    assert found.equals(pd.read_csv("new/assignments.csv"))


def test_balanced_labels_are_the_fits_and_not_the_nearest(clio):
    Path("t.csv").write_text("x\n0\n1\n4\n6\n9\n100\n")
    clio("balanced t.csv --k 2 --out out --plot p.png")
    labels = columns_of("out/assignments.csv")["cluster_index"]
    assert labels == [labels[0]] * 3 + [labels[-1]] * 3
    assert sorted(numbers_of("out/profile.csv", "mean")) == pytest.approx([5 / 3, 115 / 3])


def test_update_moves_a_saved_model(clio):
    Path("t.csv").write_text("x\n0\n2\n100\n104\n")
    Path("new.csv").write_text("note,x\na,4\n")
    clio("kmeans t.csv --init-rows 0,2 --out out --save-model m")
    assert "Added 1 row to the model" in clio("update new.csv --model m")
    assert cm.Model.load("m").centers.tolist() == [[2], [102]]


def test_bisecting_takes_no_start_ids(clio, points):
    assert "no start ids" in clio("bisecting points.csv --id-column name --start-ids p1,p2 --out out", 2)


def test_a_frames_dropped_rows_have_no_cluster():
    column = pd.Series([1, None, 9, 10], name="x")
    found = cm.fit_table(column.to_frame(), init_centroids={"x": [0, 9]}, missing="drop")
    assert found.assignments["cluster_index"].to_dict() == {0: 0, 1: None, 2: 1, 3: 1}
    assert cm.predict_table(found, column, missing="drop", append=None).assignments.equals(found.assignments)


def test_a_repeated_flag_adds_to_its_list(clio, points):
    clio("kmeans points.csv --k 3 --append name --append remark --out out")
    assert list(columns_of("out/assignments.csv"))[:2] == ["name", "remark"]


def test_a_name_in_an_error_cannot_drive_the_terminal(clio):
    Path("t.csv").write_text('"a\x1b[2J","b\nc"\nx,y\n')
    assert r"a\x1b[2J, b\nc" in clio("kmeans t.csv --k 1 --out out", 2)


@pytest.mark.parametrize(
    ("text", "encoding", "flags"),
    [
        ("x;y\n1.234;2\n3;4\n", "utf-8", "--decimal ,"),
        ("größe,y\n1.5,2\n3,4\n", "cp1252", "--encoding cp1252"),
        ("0.5,1.5\n1,2\n3,4\n", "utf-8", "--header"),
        ("+x,-y\n1,2\n3,4\n", "utf-8", ""),
    ],
)
def test_centres_may_be_written_as_the_input_is_or_as_we_write_them(clio, text, encoding, flags):
    Path("t.csv").write_text(text, encoding)
    clio(f"kmeans t.csv {flags} --init-centers t.csv --out first")
    clio(f"kmeans t.csv {flags} --init-centers first/centers.csv --out again")
    assert columns_of("again/assignments.csv") == {"cluster_index": ["0", "1"], "distance": ["0", "0"]}


def test_a_folder_is_reported_whole_and_never_written_in(clio):
    Path("t").mkdir()
    Path("t/a.csv").write_text("x,y\n1,2\n")
    Path("t/counts.csv").write_text("Title\nx,y,z\n3,4,5\n")
    assert "input's folder" in clio("kmeans t --k 1 --out t --force", 2)
    printed = clio("kmeans t --k 1 --out out")
    assert "t/counts.csv: the table starts at line 2\nColumns used: x, y\nColumns left out: z\n" in printed
