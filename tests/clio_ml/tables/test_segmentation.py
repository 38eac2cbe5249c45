"""Mixed columns, vectors, and the tables that say what each cluster means."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clio_ml as cm
from clio_client.errors import ClioWarning, InputError
from clio_ml.tables.options import Reading, Roles
from clio_ml.tables.readers import chunks
from clio_ml.tables.rows import categories, preprocessing
from clio_ml.tables.rows.input import open_input
from clio_ml.tables.writers import formats
from tests import oracle
from tests.clio_ml.tables.files import columns_of, read

MIXED = "--categorical plan,active --log spend --exclude score --id-column customer --standardize"


@pytest.fixture
def customers():
    rng, group = np.random.default_rng(0), np.arange(90) % 3
    frame = pd.DataFrame(
        {
            "customer": [f"c{at}" for at in range(90)],
            "age": rng.normal(np.array([25, 45, 70])[group], 2).round(1),
            "spend": rng.lognormal(np.array([2, 7, 4])[group], 0.3).round(2),
            "plan": np.where(rng.random(90) < 0.8, np.array(["None", "gold", "basic"])[group], "basic"),
            "active": group == 1,
            "score": rng.normal(size=90),
        }
    )
    frame.to_csv("t.csv", index=False)
    return frame


def test_mixed_columns_are_clustered_as_pandas_would_prepare_them(clio, customers, monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_BYTES", 512)
    monkeypatch.setattr(preprocessing, "RUN_VALUES", 28)
    printed = clio(f"kmeans t.csv {MIXED} --init-rows 0,1,2 --iters 5 --out out --plot p.png")
    amounts = customers[["age"]].assign(spend=np.log1p(customers["spend"]))
    dummies = pd.get_dummies(customers[["plan", "active"]].astype(str), dtype=float)
    rows = ((amounts - amounts.mean()) / amounts.std(ddof=0)).join(dummies).to_numpy()
    expected = oracle.fit(rows, rows[:3], 5)
    found = pd.read_csv("out/assignments.csv")
    assert (found["cluster_index"] == expected.labels).all()
    assert np.allclose(found["distance"], expected.distances)

    centers, groups = (
        pd.read_csv("out/centers.csv", keep_default_na=False),
        customers.groupby(expected.labels),
    )
    assert list(centers) == ["cluster_index", "age", "spend", "plan", "active"]
    assert np.allclose(centers["spend"], np.expm1(amounts["spend"].groupby(expected.labels).mean()))
    assert (centers["plan"].tolist(), centers["active"].tolist()) == (["None", "gold", "basic"], [0, 1, 0])

    profile = pd.read_csv("out/profile.csv").set_index("column")
    for name in ("age", "spend"):
        assert np.allclose(profile.loc[name, "mean"], groups[name].mean())
        assert np.allclose(profile.loc[name, "overall_mean"], customers[name].mean())
    assert np.allclose(profile.loc["spend", "difference"], expected.centers[:, 1])
    shares = groups["plan"].value_counts(normalize=True).groupby(level=0).max()
    assert np.allclose(profile.loc["plan", "share"], shares)
    assert np.allclose(
        profile.loc["plan", "overall_share"], [(customers["plan"] == p).mean() for p in centers["plan"]]
    )
    assert "Cluster 1, 30 rows (33%): active = true (100%, overall 33%); high spend (" in printed
    assert "Columns appended: customer\nColumns left out: score\n" in printed


def test_the_model_keeps_the_preprocessing_and_the_id_column(clio, customers):
    clio(f"kmeans t.csv {MIXED} --k 3 --out fit --save-model m")
    customers[::-1].iloc[:, ::-1].to_parquet("new.parquet", index=False)
    clio("predict new.parquet --model m --out new")
    fitted = columns_of("fit/assignments.csv")
    assert columns_of("new/assignments.csv") == {name: cells[::-1] for name, cells in fitted.items()}
    clio(f"kmeans t.csv {MIXED} --init-centers fit/centers.csv --out again")
    assert columns_of("again/assignments.csv") == fitted
    with pytest.warns(ClioWarning, match="'plan' has categories .* in 2 rows: 'silver'"):
        found = cm.predict_table("m", customers[:2].assign(plan="silver").drop(columns="customer"))
    assert found.assignments["cluster_index"].tolist() == list(map(int, fitted["cluster_index"][:2]))
    with pytest.raises(InputError, match="predict_table"):
        cm.predict(found.model, found.model.centers)


def test_a_plain_prediction_applies_a_tables_scaling(customers):
    found = cm.fit_table(customers, 3, columns="age,spend", standardize=True)
    plain = cm.predict(found.model, customers[["spend", "age"]])
    assert (plain.distances == found.assignments["distance"]).all()


def test_a_frames_numbered_columns_are_matched_only_with_their_like(points):
    frame = pd.DataFrame(points)
    fit = cm.fit_kmeans(frame, k=3, init="first", labels=True)
    for table in (frame[[1, 0]], "points.csv"):
        assert np.array_equal(cm.predict_table(fit, table).assignments["distance"], fit.distances)


def test_a_marker_is_a_category_unless_the_numbers_use_it_too(monkeypatch):
    assert len(read("x,region\n1,NA\n2,EU\n4,\n", categorical="region", missing="drop")[1]) == 2
    assert len(read("x,sex\n1,NA\n2,f\nNA,m\n4,m\n", categorical="sex", missing="drop")[1]) == 2
    monkeypatch.setattr(categories, "MOST_CATEGORIES", 2)
    with pytest.raises(InputError, match="more than 2 categories"):
        read("x,name\n1,a\n2,b\n4,c\n", categorical="name")


@pytest.mark.parametrize("options", [{}, {"center": "median"}, {"metric": "cosine"}, {"standardize": True}])
def test_a_profile_is_of_the_final_clusters(customers, options):
    columns = customers[["age", "spend"]]
    found = cm.fit_table(columns, 5, init="first", iters=1, **options)
    means = columns.groupby(found.assignments["cluster_index"]).mean()
    assert np.allclose(found.profile["mean"], means.stack())
    assert np.allclose(found.profile["difference"], ((means - columns.mean()) / columns.std(ddof=0)).stack())


def test_a_profile_is_weighted_and_passes_over_gaps():
    table = {"x": [1, None, 5, 90], "kind": ["a", "b", "a", None], "w": [1, 9, 3, 1]}
    found = cm.fit_table(table, init_rows=[0, 3], categorical="kind", weight_column="w", missing="mean")
    first, second = found.profile.to_pylist()[:2]
    assert (first["mean"], first["overall_mean"]) == (4, pytest.approx(106 / 5))
    assert (second["category"], second["share"]) == ("b", pytest.approx(9 / 13))


def test_one_workbook_in_which_text_stays_text(clio, monkeypatch):
    cells = ["007", "{=1+1}", "<r><t>#N/A</t></r>", "a\x1bb", "_x0041_"]
    pd.DataFrame({"=name": cells, "key": 2**60, "x": [0, 1, 7, 50, 52]}).to_parquet("t.parquet")
    command = "kmeans t.parquet --init-rows 0,4 --append =name,key --format xlsx --out"
    clio(f"{command} out")
    assert [path.name for path in Path("out").iterdir()] == ["clusters.xlsx"]
    book = openpyxl.load_workbook("out/clusters.xlsx")
    assert book.sheetnames == ["assignments", "counts", "centers", "profile"]
    assert {cell.data_type for cell in book["assignments"]["A"]} == {"s"}
    found = read(Path("out/clusters.xlsx"), sheet="assignments", columns="cluster_index", append="=name,key")
    assert found[1:] == ([[0], [0], [0], [1], [1]], {"=name": cells, "key": [str(2**60)] * 5})
    monkeypatch.setattr(formats, "MOST_ROWS", 4)
    assert "--format csv" in clio(f"{command} long", 2)


def test_a_missing_k_is_said(clio, customers):
    assert "8 was assumed; `clio choose-k`" in clio("kmeans t.csv --out out")


def vector_column(rows):
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_shards_of_embeddings(clio, dtype):
    rng = np.random.default_rng(0)
    rows = (rng.normal(0, 4, (300, 6)) + rng.normal(0, 20, (3, 6))[np.arange(300) % 3]).astype(dtype)
    for number, start in (2, 0), (10, 200):
        part = rows[start : start + 200]
        columns = {"id": np.arange(len(part)) + start, "year": [2020.0] * len(part)}
        pq.write_table(pa.table(columns | {"embedding": vector_column(part)}), f"part{number}.parquet")
    with open_input("part*.parquet", Reading(), Roles()) as reader:
        assert {block.values.dtype for block in reader.blocks()} == {np.dtype(dtype)}

    flags = "--init-rows 0,1,2 --iters 5 --append id --source --nearest 2 --save-model m --json"
    summary = json.loads(clio(f"kmeans part*.parquet {flags} --out out"))
    assert (summary["columns"], summary["left_out"]) == (["embedding"], ["year"])
    expected = oracle.fit(rows.astype(np.float32), rows[:3].astype(np.float32), 5)
    found = pd.read_csv("out/assignments.csv")
    assert (found["distance"] == expected.distances).all()
    assert found.loc[201].tolist()[:3] == [201, "part10.parquet", 1]
    closest = found.sort_values(["cluster_index", "distance"], kind="stable").groupby("cluster_index").head(2)
    nearest = pd.read_csv("out/nearest.csv")
    assert nearest.pop("rank").tolist() == [1, 2] * 3
    assert nearest[list(found)].equals(closest.reset_index(drop=True))
    assert (np.float32(read(Path("out/centers.csv"))[1]) == expected.centers).all()
    assert (cm.predict(cm.Model.load("m"), rows).labels == expected.labels).all()
    assert (cm.predict_table("m", rows).assignments["cluster_index"].to_numpy() == expected.labels).all()
    assert "pattern" in clio("kmeans **/*.parquet --k 2 --format parquet --out results", 2)


def test_vectors_in_any_form():
    rows = [[0.5, -1], [2, 30], [4, 0.25]]
    frame = pd.DataFrame({"n": [7, 3, 9], "v": rows})
    numpy_text = frame.assign(v=[str(np.array(row)) for row in rows]).to_csv(index=False)
    for source in (frame, {"n": [7, 3, 9], "v": np.array(rows)}, frame.to_csv(index=False), numpy_text):
        assert read(source)[:2] == (["v"], rows)
    assert read(frame.to_json(orient="records", lines=True), "t.jsonl")[1] == rows
    assert read(frame, columns="n,v")[1][0] == [7, 0.5, -1]
    assert read({"v": [[1, 2], None, [3, 4]], "tags": [[1], [], [1, 2]]}, missing="drop")[1] == [
        [1, 2],
        [3, 4],
    ]
    with pytest.raises(InputError, match="row 1, column 'v': the vector has 1 values, where others have 2"):
        read(frame.assign(v=[[0.5, 1], [2.0], [3, 4]]))
    with pytest.raises(InputError, match="vectors v, w; choose with --columns"):
        read(frame.assign(w=rows))
