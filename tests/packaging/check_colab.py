"""The wheel on Colab's versions of Python and its packages. `bash .ci/run colab` runs this.

DIST names the folder that holds the wheel, and COLAB_PYTHON the interpreter.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.kernel import WIDGET, start_kernel
from tests.support.openai_server import OpenAIServer, Say

pytestmark = pytest.mark.timeout(900)

PINS = Path(__file__).with_name("colab.txt")
EXTRAS = "local,agree,plot,dask,batch,redis,mcp,otel"
# Like google.colab.output: once enabled, it marks the widgets that the enabling thread displays.
COLAB_OUTPUT = f"""\
import sys, types

def mark(message):
    if {WIDGET!r} in message["content"]["data"]:
        message["content"]["metadata"][{WIDGET!r}] = dict(colab="manager")
    return message

def enable():
    if not output._widgets._installed_url:
        output._widgets._installed_url = "manager"
        get_ipython().display_pub.register_hook(mark)

output = sys.modules["google.colab.output"] = types.ModuleType("output")
output._widgets = types.SimpleNamespace(_installed_url=None)
output.enable_custom_widget_manager = enable
"""


def pip(python, command, *arguments):
    line = ["uv", "pip", command, "--python", python, *arguments]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """Its Python, and its packages from before we were installed."""
    venv = tmp_path_factory.mktemp("colab")
    subprocess.run(["uv", "venv", "-q", "--python", os.environ["COLAB_PYTHON"], venv], check=True)
    python = str(venv / "bin/python")
    pip(python, "install", "-q", "-r", PINS)
    before = pip(python, "freeze").splitlines()
    [wheel] = Path(os.environ["DIST"]).glob("*.whl")
    pip(python, "install", "-q", f"{wheel}[{EXTRAS}]")
    yield python, before
    shutil.rmtree(venv)


@pytest.fixture(scope="module")
def server():
    with OpenAIServer(default=lambda request: Say(request.prompt, usage=(250_000, 0))) as running:
        yield running


@pytest.fixture(scope="module")
def kernel(colab, server, tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("content"), colab[0], PYTHONPATH="") as kernel:
        kernel.run(COLAB_OUTPUT)
        kernel.run(
            "%load_ext rejelly_nb\nfrom rejelly_nb import *\nfrom rejelly_nb.models import *\n"
            f"echo = OpenAIModel('echo', base_url='{server.url}', price=Price(1, 0))\n%model echo"
        )
        assert kernel.eval("__import__('IPython').version_info[0]") == "7"
        yield kernel


def shows_a_widget(result):
    contents = [message["content"] for message in result.messages]
    [shown] = [content for content in contents if WIDGET in content.get("data", {})]
    return "colab" in shown["metadata"].get(WIDGET, {})


def test_installing_moves_none_of_colabs_packages(colab):
    python, before = colab
    assert "ipython==7.34.0" in before
    assert not set(before) - set(pip(python, "freeze").splitlines())


def test_an_agent_cell_runs_and_leaves_its_view(kernel):
    result = kernel.run('%%agent\nequip_instruction("Lisbon")\nawait prompt_agent(str)')
    assert result.value == "'Lisbon'" and "$0.25" in result.view["text/html"]
    assert not result.stderr


def test_a_job_runs_under_a_cap(kernel):
    kernel.run("%%prompt where(who)\nWhere is {{ who }}?")
    result = kernel.run("out = await map_agent(where, ['Ana', 'Bo'], budget=1)")
    assert "2 of 2" in result.view["text/html"] and not result.stderr
    assert kernel.eval("list(out.value)") == "['Where is Ana?', 'Where is Bo?']"
    assert kernel.eval("float(cost_summary(out).cost_usd.sum())") == "0.5"


def test_a_conversation_goes_on_across_cells(kernel):
    kernel.run("%%prompt talk(message)\n{{ message }}")
    for text in "Hello", "**Again**":
        result = kernel.run(f"%%chat talk\n{text}")
    assert "turn 2" in result.view["text/html"] and "<strong>Again" in result.view["text/html"]
    assert "2 turns" in kernel.eval("%chat talk")


def test_a_slow_run_shows_a_live_widget_and_an_interrupt_stops_it(kernel, server):
    server.script(Say("word " * 10_000, pace=0.05))
    kernel.start('%%agent\nequip_instruction("Go on")\nawait prompt_agent(str)')
    kernel.wait_for(lambda result: "word" in result.live()[1] and WIDGET in result.view)
    assert shows_a_widget(kernel.result)
    kernel.interrupt()
    result = kernel.finish()
    assert "Stopped." in result.error and WIDGET not in result.view


def test_the_explorer_and_the_live_budget_are_widgets(kernel):
    kernel.run('%%agent\nequip_instruction("Hello")\nawait prompt_agent(str)')
    for magic in ("%trace --explore", "%budget --live"):
        assert shows_a_widget(kernel.run(magic))


def test_a_comparison_gives_a_verdict_and_its_rows_are_a_widget(kernel):
    kernel.run("%%prompt same(text)\n{{ text }}")
    data = [{"text": "a", "label": "a"}, {"text": "b", "label": "c"}]
    kernel.run(f"result = await compare([same, same], {data}, score='label')")
    assert "tell whether" in kernel.eval("result._repr_html_()")
    assert shows_a_widget(kernel.run("%trace result --explore"))


def test_flags_and_hooks_are_completed(kernel):
    assert "--model" in kernel.complete("%%agent f() --mo")
    kernel.run("del equip_instruction")
    assert "equip_instruction" in kernel.complete("%%agent f()\nequip_ins")
    assert "middleware=" in kernel.complete("%%agent f()\nequip_tool(\n    f, midd")
    assert "review" in kernel.complete("%%prompt f(review)\nRead {{ rev")
    assert "gpt-6-luna" in kernel.complete("%model openai:gpt-6-l")


def test_a_traceback_shows_only_the_users_lines(kernel):
    error = kernel.attempt("%%agent\nx = 0\n1 / x").error
    assert "1 / x" in error and "get_ipython" not in error and "rejelly_nb" not in error
