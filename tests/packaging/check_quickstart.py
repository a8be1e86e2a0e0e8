"""The README's first command, in a fresh copy of the project and with no key."""

import re
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, start_browser, start_server
from tests.support.programs import require_program

expect.set_options(timeout=30_000)

ROOT = Path(__file__).parents[2]
NOTEBOOK = "notebooks/01-quickstart.ipynb"


@pytest.fixture
def browser():
    with start_browser() as browser:
        yield browser


@pytest.fixture
def clone(tmp_path):
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.timeout(900)
def test_run_all_works_and_the_saved_trace_reads_without_a_kernel(clone, browser):
    command = re.search(r"^uv (run jupyter lab \S+)", (clone / "README.md").read_text(), re.M)[1]
    assert command.endswith(NOTEBOOK)
    own = {"UV_PROJECT_ENVIRONMENT": str(clone / ".venv"), "VIRTUAL_ENV": str(clone / ".venv")}
    with start_server(clone, [require_program("uv"), *command.split()], **own) as url:
        lab = Lab(browser, url)
        lab.open(Path(NOTEBOOK).name)
        lab.command("notebook:clear-all-cell-outputs")
        lab.run_all(wait=False)
        running = lab.page.locator(".jupyter-widgets .rj-view, .rj-view:has([data-action=stop])")
        expect(running.filter(has_text="survey").first).to_contain_text("turn 1", timeout=240_000)
        expect(lab.page.get_by_text("per 100,000 reviews").last).to_contain_text("$")
        expect(lab.page.locator(".jp-OutputArea").last).to_contain_text("luna: $", timeout=60_000)
        lab.wait_until_idle()
        lab.save()

        saved = nbformat.read(clone / NOTEBOOK, 4)
        outputs = [output for cell in saved.cells for output in cell.get("outputs", ())]
        assert not [output for output in outputs if output.output_type == "error"]
        assert "widget-view" not in str(outputs) and "survey/read_review" in str(outputs)

        shutil.copy(clone / NOTEBOOK, clone / "notebooks/colleague.ipynb")
        lab.open("colleague.ipynb", kernel=False)
        survey = lab.page.locator(".rj-view", has_text="generation 4")
        survey.locator("summary", has_text="generation 1").nth(1).click()
        expect(
            survey.get_by_text("Classify the review as positive or negative.").first
        ).to_be_visible()
        assert not lab.outside
