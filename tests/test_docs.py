"""Every ```python block of the README and the docs runs. A ```py block is only a fragment."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import doc_page

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if doc_page.BLOCK.search(page.read_text("utf-8"))
]


def run_page(page, folder):
    return subprocess.run(
        [sys.executable, "-P", doc_page.__file__, page],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )


@pytest.fixture(autouse=True)
def own_ipython_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("PYTHONUTF8", "1")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_blocks_share_a_shell_and_the_one_that_fails_is_named(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport asyncio\nx = await asyncio.sleep(0, 1)\n%time x\n```\n"
        "```py\nnot run\n```\n"
        "```python\nassert x == 2\n```\n"
    )
    assert "The block at page.md:9 failed." in run_page(page, tmp_path).stderr
