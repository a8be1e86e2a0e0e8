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
