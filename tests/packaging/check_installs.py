"""Installs into fresh environments. Too slow for the suite: `bash .ci/run installs` runs them.

DIST names the folder that holds the wheel. The installs from git take the last commit.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from playwright.sync_api import expect

from tests.support.kernel import start_kernel
from tests.support.lab import TOKEN, Lab, start_browser, start_server, write_notebook

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
BINDER_MEMORY = 2 * 10**9
SETUP = """\
%load_ext rejelly_nb
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
model = MockModel("Lisbon", usage=Usage(250_000, 0), price=Price(1, 1))
%model model
"""
AGENT = '%%agent\nequip_instruction("Where?")\nawait prompt_agent(str)'


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        self.python = str(self.bin / "python")
        self.run("uv", "venv", "-q", "--seed", "--python", sys.executable, folder / "venv")

    def run(self, *command, cwd=None, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=os.environ | variables, **options
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def install(self, *requirements):
        self.run("uv", "pip", "install", "-q", "--python", self.python, *requirements)

    def check_agent(self):
        with start_kernel(self.folder, self.python) as kernel:
            kernel.run(SETUP)
            result = kernel.run(AGENT)
            assert result.value == "'Lisbon'" and "$0.25" in result.view["text/html"]
            assert str(self.folder) in kernel.eval("__import__('rejelly_nb').__file__")

    def check_extension(self):
        listed = self.run(self.bin / "jupyter-labextension", "list")
        assert re.search(r"rejelly-nb v\S+ .*enabled.*OK.*python, rejelly_nb", listed), listed


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)  # each is about a gigabyte


@pytest.fixture
def wheel():
    [wheel] = Path(os.environ["DIST"]).glob("*.whl")
    return wheel


@pytest.fixture
def path_without_node(environment):
    """The environment's programs, and all on the PATH that is not Node's."""
    links = environment.folder / "programs"
    links.mkdir()
    for folder in os.defpath.split(os.pathsep):
        for program in Path(folder).iterdir():
            if not re.match(r"node|np[mx]|corepack|yarn", program.name):
                with suppress(FileExistsError):
                    (links / program.name).symlink_to(program)
    return f"{environment.bin}{os.pathsep}{links}"


def test_the_base_install_runs_agents_on_ipykernel_6_and_ipython_8(environment, wheel):
    environment.install(wheel, "ipykernel<7", "ipython<9")
    environment.check_agent()
    with start_kernel(environment.folder, environment.python) as kernel:
        kernel.run(f"{SETUP}from rejelly_nb import *\nfrom rejelly_nb.models import *")
        kernel.run("%%prompt where(who)\nWhere is {{ who }}?")
        assert kernel.eval("list((await map_agent(where, ['Ana'])).value)") == "['Lisbon']"
        assert "[plot]" in kernel.attempt("plot_costs()").error


def test_the_wheel_brings_the_extension_which_also_works_in_notebook_7(environment, wheel):
    environment.install(f"{wheel}[lab]", "notebook>=7")
    environment.check_agent()
    environment.check_extension()
    write_notebook(environment.folder / "n.ipynb", SETUP, AGENT)
    command = [environment.python, "-m", "notebook", "--JupyterNotebookApp.expose_app_in_browser=1"]
    with start_server(environment.folder, command) as url, start_browser() as browser:
        lab, complaints = Lab(browser, url), []
        lab.page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        lab.page.goto(f"{url}/notebooks/n.ipynb?token={TOKEN}")
        lab.page.wait_for_function("window.jupyterapp")
        lab.wait_until_idle()
        lab.run_all()
        lab.command("rejelly-nb:show-panel")
        expect(lab.page.locator(".rjp-amount")).to_contain_text("$0.25")
        expect(lab.page.locator(".rjp-amount")).to_be_visible()
        assert not [line for line in complaints if "rejelly" in line]


def test_pip_installs_from_a_git_url_on_a_machine_without_node(environment, path_without_node):
    assert shutil.which("node", path=path_without_node) is None
    requirement = f"rejelly_nb[lab] @ git+{ROOT.as_uri()}"
    environment.run("pip", "install", "--no-compile", requirement, PATH=path_without_node)
    environment.check_agent()
    environment.check_extension()


def test_binders_steps_give_a_lab_that_runs_the_quickstart_within_2_gb(environment):
    """As on Binder, the repository is the home folder. The model's cache is kept to save time."""
    home = environment.folder / "home"
    environment.run("git", "clone", "-q", ROOT, home)
    path = f"{environment.bin}{os.pathsep}{os.environ['PATH']}"
    environment.run(
        "pip", "install", "--no-compile", "-r", "binder/requirements.txt", cwd=home, PATH=path
    )
    variables = {"PATH": path, "HOME": str(home), "HF_HUB_CACHE": HF_HUB_CACHE}
    environment.run("binder/postBuild", cwd=home, **variables)
    environment.check_extension()

    command = [environment.bin / "jupyter-lab"]
    with (
        start_server(home, command, HF_HUB_OFFLINE="1", **variables) as url,
        start_browser() as browser,
    ):
        lab = Lab(browser, url)
        lab.page.goto(f"{url}/?token={TOKEN}")
        lab.page.wait_for_function("window.jupyterapp")
        lab.wait_until_idle()
        lab.command("notebook:clear-all-cell-outputs")
        lab.run_all()
        lab.command("rejelly-nb:show-panel")
        expect(lab.page.locator(".rjp-title")).to_contain_text("01-quickstart.ipynb")
        expect(lab.page.locator(".rjp-costs")).to_contain_text("local")
        assert not lab.page.locator(".jp-OutputArea .ansi-red-fg").count()
        used = peak_memory_under(environment.folder)
    print(f"The server and the kernel took at most {used / 1e6:,.0f} MB.")
    assert 0 < used < BINDER_MEMORY


def peak_memory_under(folder):
    """The sum of the peaks of our descendants that run from this folder, in bytes."""
    children = psutil.Process().children(recursive=True)
    ours = [child for child in children if child.cmdline()[0].startswith(str(folder))]
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in ours]
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 for status in statuses)
