import subprocess
import sys
from importlib import import_module

import pytest

from rejelly_nb.errors import MissingExtraError

OPTIONAL = {"mcp", "langchain_core", "opentelemetry", "mistralrs", "huggingface_hub", "distributed"}

EVERYDAY_USE = """
import sys
import rejelly_nb.integrations
from IPython.core.interactiveshell import InteractiveShell
from rejelly_nb import *
from rejelly_nb.models import *
from rejelly_nb.testing import *
from rejelly_nb.tracing import *

InteractiveShell.instance().run_line_magic("load_ext", "rejelly_nb")
LocalModel()

@create_agent(model=MockModel("Hi"))
async def greet():
    await prompt_chat("Hello")

greet.run_sync()
last_run().save("run.jsonl")
usage_frame(load_run("run.jsonl"))
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_no_optional_library_is_imported_unless_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-c", EVERYDAY_USE], cwd=tmp_path, text=True)
    imported = set(output.split())
    assert "pandas" in imported and not imported & OPTIONAL


@pytest.mark.parametrize(("extra", "library"), [("mcp", "mcp"), ("otel", "opentelemetry")])
def test_a_missing_library_names_its_extra(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"rejelly_nb.integrations.{extra}", raising=False)
    with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
        import_module(f"rejelly_nb.integrations.{extra}")


@pytest.mark.parametrize(
    ("extra", "advice"),
    [("batch", 'run: pip install "one>=1" "two>=2"'), ("unlisted", 'pip install ".[unlisted]"')],
)
def test_the_advice_for_a_missing_extra_works_without_a_clone(tmp_path, monkeypatch, extra, advice):
    needs = ["base", "one>=1; extra == 'batch'", "two>=2; extra == 'batch'", "x; extra == 'plot'"]
    (installed := tmp_path / "rejelly_nb-1.dist-info").mkdir()
    (installed / "METADATA").write_text("".join(f"Requires-Dist: {each}\n" for each in needs))
    monkeypatch.syspath_prepend(tmp_path)
    assert str(MissingExtraError("This", extra)).endswith(advice)


def test_defining_an_agent_loads_no_heavy_library():
    code = "import sys, rejelly_nb as r; r.create_agent, r.models.OpenAIModel; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "rejelly_nb.core.agents.agent" in loaded
    assert not loaded & {"aiohttp", "numpy", "pandas", "pydantic"}
