import shlex
from pathlib import Path

import pytest

from clio_ml.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clio(capsys):
    """Run a command in this process. Gives what it printed, or its message if it is meant to fail."""

    def run(command, status=0):
        capsys.readouterr()
        found = main(shlex.split(command))
        out, err = capsys.readouterr()
        assert found == status, err
        assert not status or err.count("\n") == 1
        return err if status else out

    return run


@pytest.fixture
def points():
    """Three groups of twenty, in turn, as `points.csv`."""
    from tests.clio_ml.tables.files import grouped_rows

    rows = grouped_rows(60)
    lines = [f"p{at},{x!r},{y!r},note\n" for at, (x, y) in enumerate(rows.tolist())]
    Path("points.csv").write_text("name,x,y,remark\n" + "".join(lines))
    return rows
