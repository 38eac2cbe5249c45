import resource
import time

import numpy as np
import psutil
import pytest

from chimod_server.runtime.objects.store import DAY
from clio_client import KMeansClient, KMeansParams
from clio_client.contract.backend import DatasetOptions, SaveAs
from clio_client.contract.blocks import Block
from clio_client.errors import DataError, NameTakenError, NotFoundError, ResourceError, StorageError
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.runtime.toy import ToyParams

X = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
PARAMS = KMeansParams(4, 5, init="first")
EXPECTED = oracle.fit(X, X[:4], 5)


def test_datasets_and_models_are_there_after_a_restart(start, runtime, owner):
    name = "../../events; DROP TABLE entries"
    dataset = owner.register(X, name, cache_pages=3, page_rows=64)
    assert (dataset.rows, dataset.dims, dataset.pages, dataset.nbytes) == (1000, 8, 16, X.nbytes)
    owner.fit(dataset, PARAMS, save_as=name)
    runtime.close()
    again = KMeansClient(backend=start().backend())
    assert again.datasets() == [dataset]
    assert [(model.name, model.k, model.dims) for model in again.models()] == [(name, 4, 8)]
    oracle.assert_same(again.fit(name, PARAMS, labels=True), EXPECTED)
    assert again.predict(name, name).labels.tolist() == EXPECTED.labels.tolist()


def test_stats_are_those_of_one_fit(owner):
    def stats(dataset):
        found = owner.fit(dataset, KMeansParams(4, 5, threads=1, init_centroids=X[:4])).stats
        return found.faults, found.evicts, found.puts

    whole, single = owner.register(X, page_rows=100), owner.register(X, cache_pages=1, page_rows=100)
    assert [stats(whole), stats(whole)] == [(10, 0, 0), (0, 0, 0)]
    faults, evicts, _ = stats(single)
    assert faults >= 50  # ten pages, and then most of their rows in each pass
    assert evicts == 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dims", [1, 37, 4000])
def test_rows_that_are_read_one_by_one_give_the_same_bits(owner, dims, dtype):
    rows = rows_of("blobs", 600 if dims > 100 else 6000, dims, dtype)
    weights = np.arange(len(rows)) % 5 + 0.5 if dims == 37 else None
    dataset = owner.register(rows, weights=weights, cache_pages=4, page_rows=len(rows) // 13)
    found = owner.fit(dataset, KMeansParams(7, 6, init="first"), labels=True)
    oracle.assert_same(found, oracle.fit(rows, rows[:7], 6, weights))


def test_rows_that_bounds_settle_are_not_read_again(owner):
    rows = rows_of("tight blobs", 2000, 256)
    start = rows[np.unique(rows[:, 0].round(-2), return_index=True)[1]]
    dataset = owner.register(rows, cache_pages=2, page_rows=100)
    found = owner.fit(dataset, KMeansParams(len(start), 10, init_centroids=start))
    assert found.stats.faults <= 2 * dataset.pages  # the first pass, and the objective


@pytest.mark.parametrize("damage", ["a bit", "a NaN", "cut short"])
def test_a_row_that_is_damaged_after_the_first_pass_fails_the_fit(owner, files, damage):
    dataset = owner.register(X, "rows", cache_pages=2, page_rows=100)

    def spoil(_):
        with files("*.values")[0].open("r+b") as file:
            file.seek(750 * X[0].nbytes)
            if damage == "cut short":
                file.truncate()
            else:
                file.write(np.float32(np.nan) if damage == "a NaN" else X[750, :1].view(np.int32) ^ 1)

    with pytest.raises(StorageError, match=r"page [789] of dataset 'rows' is damaged"):
        owner.fit(dataset, PARAMS, progress=spoil)


def test_a_name_is_taken_until_it_is_replaced_or_dropped(owner, files):
    owner.register(X, "rows")
    result = owner.fit("rows", PARAMS, save_as="rows")
    for again in lambda: owner.register(X, "rows"), lambda: owner.fit("rows", PARAMS, save_as="rows"):
        with pytest.raises(NameTakenError, match="replace=True"):
            again()
    assert owner.register(X[:10], "rows", replace=True).rows == 10
    owner.save_model(result, "rows", replace=True)
    owner.drop("rows")
    owner.drop_model("rows")
    assert not files()
    with pytest.raises(NotFoundError, match="'rows'"):
        owner.dataset("rows")


def test_a_repeated_request_makes_one_object(runtime, owner, files):
    backend, model = runtime.backend(), owner.fit(X, PARAMS).model
    for name in "rows", None:
        uploads = [backend.upload(DatasetOptions(name), f"request {name}") for _ in range(2)]
        for upload in uploads:
            upload.append(Block(X))
        assert uploads[0].finish() == uploads[1].finish()
    assert backend.save_model(model, SaveAs("m"), "once") == backend.save_model(model, SaveAs("m"), "once")
    assert (len(files("*.values")), len(files("*.model"))) == (2, 1)


def test_a_bad_or_abandoned_upload_leaves_nothing(runtime, owner, files):
    bad = X.copy()
    bad[7, 1] = np.inf
    with pytest.raises(DataError, match="infinity at row 1007, column 1"):
        owner.register(iter([X, bad]), "rows")
    with pytest.raises(DataError, match="3 columns"):
        runtime.backend().register([Block(X), Block(X[:, :3].copy())], DatasetOptions("rows"))
    upload = runtime.backend().upload(DatasetOptions("rows"))
    upload.append(Block(X))
    assert owner.datasets() == []
    upload.abort()
    assert not files()


def test_a_full_disk_fails_that_upload_alone(owner, files):
    owner.register(X, "small")
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(ResourceError, match="no room on disk"):
            owner.register(np.tile(X, (300, 1)), "large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == before
    oracle.assert_same(owner.fit("small", PARAMS), EXPECTED)


@pytest.mark.parametrize("part", ["values", "pages", "model"])
@pytest.mark.parametrize("missing", [False, True])
def test_damage_names_the_object_and_it_can_still_be_dropped(owner, files, part, missing):
    owner.register(X, "events")
    owner.fit(X, PARAMS, save_as="events")
    [path] = files(f"*.{part}")
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.unlink() if missing else path.write_bytes(data)
    with pytest.raises(StorageError, match=f"{'model' if part == 'model' else 'dataset'} 'events'"):
        owner.predict("events", "events")
    owner.drop("events")
    owner.drop_model("events")
    assert not files()


def test_unnamed_datasets_go_with_their_own_client(runtime):
    first, second = (KMeansClient(backend=runtime.backend(client=name)) for name in "ab")
    first.register(X)
    kept = [first.register(X, "named"), second.register(X)]
    first.close()
    assert second.datasets() == kept


def test_a_job_keeps_a_dropped_dataset_to_its_end(owner, toy, files):
    job = owner.submit(owner.register(X, "rows"), ToyParams(pause_at=1))
    owner.drop("rows")
    assert files("*.values")
    toy.gate.set()
    assert job.result().counts == [1000]
    assert not files("*.values")


def test_things_expire_but_not_while_in_use(runtime, owner, toy, files):
    def left_after(days):
        runtime.upkeep.expire(time.time() + days * DAY)
        return [each.name[:3] for each in owner.datasets() + owner.models()], len(owner.jobs())

    owner.register(X, "for ever")
    owner.register(X)
    owner.fit(X, PARAMS, save_as="model", lifecycle_days=3)
    job = owner.submit(owner.register(X, "busy", lifecycle_days=0.1), ToyParams(pause_at=1))
    assert left_after(0.5) == (["for", "tmp", "bus", "mod"], 1)
    assert left_after(2) == (["for", "bus", "mod"], 1)
    assert left_after(100) == (["for", "bus"], 1)
    toy.gate.set()
    job.result()
    assert left_after(6) == (["for"], 1)
    assert left_after(8) == (["for"], 0)
    assert len(files()) == 2


def test_use_puts_off_the_expiry_of_an_unnamed_dataset(runtime, owner):
    used, _ = owner.register(X), owner.register(X)
    a_day_after_both = time.time() + DAY
    owner.fit(used, PARAMS)
    runtime.upkeep.expire(a_day_after_both)
    assert owner.datasets() == [used]


def test_a_dataset_larger_than_memory_fits_and_predicts_within_it(start):
    rows = np.tile(X, (600, 1))
    client, used = KMeansClient(backend=start(memory=6 << 20).backend()), []
    dataset = client.register(rows)
    result = client.fit(dataset, PARAMS, labels=True, progress=lambda _: used.append(client.status().memory))
    assert result.centers.tobytes() == EXPECTED.centers.tobytes()
    assert np.array_equal(result.labels, np.tile(EXPECTED.labels, 600))
    assert result.stats.evicts > dataset.pages
    assert all(0 < memory["used"] <= 6 << 20 for memory in used)


def test_dropping_returns_memory_to_the_system(owner):
    dataset = owner.register(np.ones((1 << 20, 8), np.float32))
    owner.fit(dataset, ToyParams())
    held = psutil.Process().memory_info().rss
    assert owner.status().memory["used"] >= 32 << 20
    owner.drop(dataset)
    assert owner.status().memory["used"] == 0
    assert held - psutil.Process().memory_info().rss > 30 << 20


@pytest.mark.parametrize(
    ("changes", "has_digest"),
    [({"rows": 600}, True), ({"values": [1e-3, 1e-3]}, True), ({"rows": 600}, False), ({"dims": 4}, False)],
)
def test_a_changed_catalog_entry_is_damage(runtime, owner, files, changes, has_digest):
    (entry,) = runtime.store.catalog.find(id=owner.register(X, "rows").id)
    details = {key: value for key, value in entry.details.items() if has_digest or key != "digest"}
    runtime.store.catalog.update(entry.id, details=details | changes)
    with pytest.raises(StorageError, match="entry for dataset 'rows' is damaged"):
        owner.fit("rows", ToyParams())
    owner.drop("rows")
    assert not files()


def test_drop_works_when_no_file_can_grow(runtime, owner, files):
    for name in "abcd":
        owner.register(X, name)
    limits, log = resource.getrlimit(resource.RLIMIT_FSIZE), runtime.settings.data_dir / "catalog.sqlite-wal"
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size, limits[1]))
    try:
        for name in "abcd":
            owner.drop(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (files(), owner.datasets(), runtime.store.catalog.disk_used("")) == ([], [], 0)


def test_only_so_many_idle_datasets_keep_pages(owner, monkeypatch):
    monkeypatch.setattr("chimod_server.runtime.objects.datasets.IDLE_CACHES", 2)
    datasets = [owner.register(X) for _ in range(4)]
    faults = [owner.fit(datasets[at], ToyParams()).stats.faults for at in (0, 1, 2, 3, 1, 0)]
    assert faults == [1, 1, 1, 1, 0, 1]
