"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.serving import ROOT, ServerProcess

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def local_server():
    """On what is the default socket for a process with its environment."""
    server = ServerProcess()
    (server.folder / "chimod").mkdir(0o700)
    server.flags += ["--listen", f"unix:{server.folder}/chimod/server.sock"]
    with server:
        yield server


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, local_server, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    client = local_server.client()
    for dataset in client.datasets():
        client.drop(dataset)
    for model in client.models():
        client.drop_model(model.name)
    environment = os.environ | local_server.env
    ran = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
