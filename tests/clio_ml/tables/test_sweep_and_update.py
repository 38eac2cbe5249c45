import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import clio_ml as cm
from clio_client.errors import ParamsError

GROUPS = np.arange(60) % 3


def test_the_scores_of_a_sweep_are_scikit_learns(points):
    found = cm.choose_k("points.csv", [1, 3, 5], seed=0)
    assert (found["best_k"], found["criterion"], found["sampled_rows"]) == (3, "silhouette", 60)
    assert found["scores"][0]["davies_bouldin"] is None
    for name in ("silhouette", "calinski_harabasz", "davies_bouldin"):
        assert found["scores"][1][name] == pytest.approx(getattr(metrics, f"{name}_score")(points, GROUPS))
        assert cm.choose_k("points.csv", [3, 5], criterion=name, sample=20)["best_k"] == 3


def test_many_small_clusters_are_not_mistaken_for_fewer():
    rng = np.random.default_rng(0)
    rows = (np.indices((20, 20)).reshape(2, -1).T * 20.0).repeat(5, axis=0) + rng.normal(size=(2000, 2))
    found = cm.choose_k(rows, [4, 400], sample=100, seed=0)
    assert found["best_k"] == 400
    assert found["scores"][1]["silhouette"] > 0.8


def test_bic_compares_mixtures(points):
    found = cm.choose_k("points.csv", [1, 2, 3, 6], criterion="bic", covariance="spherical", seed=0)
    assert found["best_k"] == min(found["scores"], key=lambda each: each["bic"])["k"] == 3
    with pytest.raises(ParamsError, match="only a mixture"):
        cm.choose_k("points.csv", criterion="bic", method="kmeans")


def test_an_update_takes_the_models_preprocessing_and_replaces_its_file(points):
    cm.fit_table("points.csv", k=3, standardize=True, save_model="shops.model")
    pd.DataFrame({"y": points[:, 1] + 0.3, "x": points[:, 0], "w": 2}).to_csv("more.csv", index=False)
    before = cm.Model.load("shops.model")
    summary = cm.update_table("shops.model", "more.csv", weight_column="w").summary
    after = cm.Model.load("shops.model")
    assert (summary["added_rows"], summary["counts"]) == (60, [40, 40, 40])
    np.testing.assert_allclose(
        (after.centers - before.centers) * before.column_scales, [[0, 0.2]] * 3, atol=1e-9
    )
    assert json.dumps(after.notes) == json.dumps(before.notes)
    stored = Path("shops.model").read_bytes()
    Path("bad.csv").write_text("x,y\n1,2\n3,oops\n")
    with pytest.raises(cm.ClioError, match="line 3"):
        cm.update_table("shops.model", "bad.csv")
    assert Path("shops.model").read_bytes() == stored


def test_updates_of_one_file_wait_for_each_other(points):
    cm.fit_table("points.csv", k=3, save_model="shops.model")
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(cm.update_table, ["shops.model"] * 3, ["points.csv"] * 3)
    assert sorted(each.summary["rows"] for each in found) == [120, 180, 240]


def test_a_model_on_a_server_takes_a_file_once(points, server):
    place = {"server": server.address}
    cm.fit_table("points.csv", k=3, standardize=True, save_model="updated-from-a-file", **place)
    for _ in range(2):
        assert (
            cm.update_table("updated-from-a-file", "points.csv", batch_id="a", **place).summary["rows"] == 120
        )
    assert (
        sorted(cm.predict_table("updated-from-a-file", "points.csv", **place).summary["counts"]) == [20] * 3
    )
