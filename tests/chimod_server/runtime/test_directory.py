import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from clio_client import KMeansClient, KMeansParams
from clio_client.errors import StorageError
from tests import oracle

X = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)

# Registers, fits and drops until it is killed, and says what has been acknowledged.
VICTIM = """
import itertools, sys
import numpy as np
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from clio_client import KMeansClient, KMeansParams

X = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
client = KMeansClient(backend=Runtime(Settings(sys.argv[1], device="cpu", checkpoint_seconds=1e-3)).backend())
client.fit(X, KMeansParams(4))
for number in itertools.count():
    name = f"{sys.argv[2]}-{number}"
    client.register(iter(np.split(X, 20)), name, page_rows=500, cache_pages=2)
    print("registered", name, flush=True)
    job = client.submit(name, KMeansParams(4, 12, init="first"), save_as=name)
    print("submitted", job.id, flush=True)
    if number % 2:
        print("dropping", name, flush=True)
        client.drop(name)
        print("dropped", name, flush=True)
"""


def test_whatever_was_acknowledged_survives_a_kill(start, tmp_path, files):
    rng, said = (
        random.Random(0),
        {"registered": set(), "submitted": set(), "dropping": set(), "dropped": set()},
    )
    for life in range(5):
        command = [sys.executable, "-c", VICTIM, tmp_path / "data", str(life)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[3]
        ) as victim:
            lines = [victim.stdout.readline() for _ in range(rng.randint(2, 9))]
            time.sleep(rng.uniform(0, 0.02))
            victim.kill()
            for line in lines + victim.stdout.readlines():
                if line.endswith("\n"):
                    said[line.split()[0]].add(line.split()[1])
    assert len(said["submitted"]) >= 5
    client, expected = KMeansClient(backend=start().backend()), oracle.fit(X, X[:4], 12)
    assert said["submitted"] <= {info.id for info in client.jobs()}
    for info in client.jobs():
        job = client.job(info.id)
        oracle.assert_same(job.result(), expected)
        assert [event.moved for event in job.events()] == expected.moved
        assert client.model(info.dataset).centers.tobytes() == expected.centers.tobytes()
    names = {dataset.name for dataset in client.datasets()}
    assert said["registered"] - said["dropping"] <= names
    assert not names & said["dropped"]
    for name in names:
        oracle.assert_same(client.fit(name, KMeansParams(4, 12, init="first")), expected)
    assert len(files()) == 2 * len(names) + 3 * len(client.jobs())


def test_the_directory_is_private_and_has_one_runtime(start, runtime):
    assert runtime.settings.data_dir.stat().st_mode & 0o777 == 0o700
    with pytest.raises(StorageError, match="in use by another server"):
        start()
    runtime.close()
    start()


def test_a_shared_folder_is_not_made_private(start, tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(StorageError, match="shared with other users"):
        start(data_dir=tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o777


def test_leftovers_are_swept_and_other_peoples_files_are_not(start, runtime, files):
    runtime.close()
    for name in "0" * 24 + ".values", "notes.txt":
        (runtime.settings.data_dir / "objects" / name).write_text("x")
    start()
    assert [path.name for path in files()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("FORMAT", "3\n", "has format 3"),
        ("catalog.sqlite", "", "missing or empty"),
        ("catalog.sqlite", "x" * 999, "catalog"),
    ],
)
def test_a_newer_or_broken_directory_is_refused_untouched(start, runtime, owner, name, text, message):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = runtime.settings.data_dir
    owner.register(X, "rows")
    runtime.close()
    (folder / name).write_text(text)
    before = contents()
    with pytest.raises(StorageError, match=message):
        start()
    assert contents() == before


def test_a_runtime_needs_no_dask():
    program = "import sys, chimod_server.app; assert not {'dask', 'distributed'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[3])
