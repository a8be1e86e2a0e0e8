import re
import subprocess
import sys

import nbformat
import pexpect
import pytest

from tests.notebook.kernel.test_stopping import REFUND, SETUP
from tests.support.kernel import kernel_environment, start_kernel

MAGICS = ["%agent", "%%agent", "%%prompt", "%equip_scope", "%equip_resource", "%model", "%budget"]
MAGICS += ["%trace", "%replay", "%cache", "%costs", "%agent_export", "%%chat"]
STATE = """(lambda s: [
    len(s.input_transformers_cleanup), len(s.input_transformers_post), len(s.configurables),
    len(s.Completer.custom_matchers), sum(map(len, s.events.callbacks.values())),
    "agent" in s.magics_manager.magics["cell"], [n for n in s.user_ns if n[0] != "_"],
    s._object_find.__name__,
])(get_ipython())"""


def test_loading_is_light_and_unloading_leaves_nothing(tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run("%unload_ext nothing")  # IPython loads its own magics on first use
        before = kernel.eval(STATE)
        kernel.run("%load_ext rejelly_nb")
        loaded = kernel.eval(STATE)
        heavy = "{'openai', 'pandas', 'anywidget', 'jinja2', 'genai_prices', 'mistralrs'}"
        assert kernel.eval(f"{heavy} & set(__import__('sys').modules)") == "set()"
        kernel.run("%reload_ext rejelly_nb")
        assert kernel.eval(STATE) == loaded != before
        kernel.run("%unload_ext rejelly_nb")
        assert kernel.eval(STATE) == before
        assert not (tmp_path / ".rejelly").exists()


def test_every_magic_has_help_with_an_example(kernel):
    for magic in MAGICS:
        [page] = kernel.run(f"{magic}?").reply["payload"]
        assert re.search(rf"^ *(\w+ = )?{magic} ", page["data"]["text/plain"], re.MULTILINE), magic


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("%%agent f() --max-ret", "--max-retries"),
        ("%%prompt --to", "--tools"),
        ("%model ope", "openai:"),
        ("%%agent --model ec", "echo"),
        ("%cache cl", "clear"),
        ("%trace --d", "--diff"),
        ("%agent_export wri", "writer"),
        ("%%agent f()\nequip_sy", "equip_system"),
    ],
)
def test_tab_completes_flags_models_agents_and_hooks(kernel, typed, expected):
    kernel.run("%%agent writer()\n1")
    assert expected in kernel.complete(typed)


def test_nbconvert_runs_a_notebook_and_exports_a_readable_page(tmp_path):
    cells = [
        "%load_ext rejelly_nb\nfrom rejelly_nb.testing import MockModel\n"
        "m = MockModel('<b>$5 to $9</b>', delay=0.3)\n%model m",
        "%%prompt --out price\nHow much?",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, tmp_path / "n.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "html", "n.ipynb"]
    subprocess.run(command, cwd=tmp_path, env=kernel_environment(tmp_path), check=True)
    page = (tmp_path / "n.html").read_text()
    assert "generation 1" in page and "&lt;b&gt;$5 to $9&lt;/b&gt;" in page
    assert "widget-view+json" not in page.partition("<body")[2]


def test_in_a_terminal_magics_run_approval_is_typed_and_ctrl_c_stops(tmp_path):
    imports = "import asyncio, rejelly_nb as rj\nfrom rejelly_nb.testing import *\n"
    (tmp_path / "agents.py").write_text(
        f"{imports}from rejelly_nb.models import Price\n{SETUP}{REFUND}"
    )
    arguments = ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--ext=rejelly_nb"]
    environment = kernel_environment(tmp_path) | {"PROMPT_TOOLKIT_NO_CPR": "1"}
    shell = pexpect.spawn(
        sys.executable, arguments, cwd=tmp_path, env=environment, encoding="utf-8", use_poll=True
    )

    def enter(line, *expected):
        shell.sendline(line)
        for text in expected:
            shell.expect_exact(text, timeout=60)

    try:
        enter("from agents import *", "In [2]")
        enter("%agent clerk()", "[y/N]")
        enter("y", "Done: clerk", "In [3]")
        for cell in ("%agent parent()", "await parent()"):
            enter(cell, "streaming", "streaming")
            shell.sendintr()
            shell.expect_exact("Stopped: parent", timeout=10)
        enter("paid, sorted(closed), len(slow.calls)", "([5], [1, 1, 2, 2], 4)")
    finally:
        shell.close(force=True)


@pytest.mark.parametrize("cell", ["%run inner.ipynb", "%%capture\n%run inner.ipynb"])
def test_a_notebook_that_loads_the_extension_can_be_run_from_a_cell(kernel, cell):
    cells = ["%load_ext rejelly_nb", "%%agent one()\n1", "", "x = %agent one()"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, kernel.folder / "inner.ipynb")
    kernel.run("%unload_ext rejelly_nb")
    kernel.run(cell)
    result = kernel.run("x + await one()")
    assert result.value == "2" and result.view["text/plain"].startswith("Done: one")
    assert kernel.eval("len(get_ipython().meta.rejelly.cells)") == "1"


def test_the_settings_and_the_last_run_outlast_a_reset(kernel):
    kernel.run("%equip_scope a='kept'")
    kernel.run("%%prompt\n{{ a }}")
    kernel.run("%reset -f")
    assert "kept" in kernel.run("%trace").view["text/plain"]
    assert kernel.eval("%%prompt\n{{ a }} too") == "'kept too'"


def test_agents_run_in_a_pool_that_a_cell_forks(kernel):
    kernel.run("def add(n: int):\n    return n + 1")
    kernel.run("%%agent count(n)\nawait prompt_chat('Hi.')\nawait call_tool(add, n=n)")
    kernel.run("def work(n):\n    return count.run_sync(n)")
    result = kernel.run(
        "import multiprocessing\nawait count(0)\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    counts = pool.map_async(work, [1, 2, 3]).get(20)\ncounts"
    )
    assert result.value == "[2, 3, 4]"
    assert kernel.eval("await count(4)") == "5"
