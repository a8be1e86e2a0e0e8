import subprocess
import sys

import pytest

NOTEBOOK = [
    'import json, pandas as pd\nTeam = Literal["billing", "other"]\nLIMITS = {"refund": 50}',
    "class Triage(BaseModel):\n    team: Team\n\n"
    "def limit(kind: str):\n    return json.dumps(LIMITS[kind])\n\n"
    "def unused(): pass",
    "def reply(call):\n"
    "    if len(call.messages) < 3:\n        return calls_tool('limit', kind='refund')\n"
    "    return {'team': 'billing' if call.messages[-1]['content'] == '50' else 'other'}\n"
    "scripted = MockModel(reply)",
    "%model scripted\n%equip_scope company='Acme'",
    "%%prompt sort(ticket) -> Triage --tools limit --system {{company}}\n{{ ticket }}",
    "# Sorts a ticket.\n%%agent triage(ticket: str) --budget 1 --max-retries 1\n"
    "# the scope is carried too\n(await sort(ticket)).team, expect_scope()['company']",
]


def run_in_fresh_process(kernel, code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=kernel.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_exported_module_runs_in_a_fresh_process(kernel):
    for cell in NOTEBOOK:
        kernel.run(cell)
    assert kernel.run("%agent_export triage desk.py").stdout == (
        "Wrote desk.py. It holds a copy of this data, so check it before you share it: "
        "LIMITS (1 item), the scope's 'company'.\n"
    )
    code = "import desk; print(desk.triage.run_sync('x'), desk.triage.config.max_retries)"
    assert run_in_fresh_process(kernel, code) == "('billing', 'Acme') 1\n"
    source = (kernel.folder / "desk.py").read_text()
    assert "# the scope is carried too" in source and "max_usd=1.0" in source
    assert "unused" not in source and "pandas" not in source


def test_data_and_secrets_are_named_and_left_behind(kernel):
    kernel.run("import pandas as pd\norders = pd.DataFrame({'a': [1]})\napi_key = 'hunter2'")
    kernel.run("%%agent count()\nlen(orders), api_key")
    said = kernel.run("%agent_export count").stdout
    assert "api_key (str), orders (DataFrame)" in said
    assert "hunter2" not in (kernel.folder / "count.py").read_text()
    code = "import count as m; m.orders, m.api_key = 'ab', 1; print(m.count.run_sync())"
    assert run_in_fresh_process(kernel, code) == "(2, 1)\n"


def test_a_file_is_never_overwritten_unasked(kernel):
    kernel.run("%%agent one()\n1")
    (kernel.folder / "one.py").write_text("mine")
    assert "Add --force" in kernel.attempt("%agent_export one one.py").error
    assert (kernel.folder / "one.py").read_text() == "mine"
    kernel.run("%agent_export one one.py --force")
    assert run_in_fresh_process(kernel, "import one; print(one.one.run_sync())") == "1\n"


def test_an_unchanged_agent_is_exported_again_without_force(kernel):
    for _ in range(2):
        kernel.run("%%agent same()\n1")
        assert "Wrote same.py" in kernel.run("%agent_export same same.py").stdout


def test_what_was_rebound_listed_or_imported_in_steps_is_carried(kernel):
    kernel.run(
        "import xml.dom\nimport xml.sax\nfrom textwrap import *\n"
        "create_agent = 'of another library'\ndef a(): return 1\nTOOLS = [a]\n"
        "async def twice(ctx, next): return 2 * await next()"
    )
    for _ in range(2):
        kernel.run("%%agent f()\n[TOOLS[0](), dedent(' x'), xml.dom.Node.TEXT_NODE]")
        kernel.run("f = rj.augment_agent(f, [twice])")
    assert kernel.run("%agent_export f steps.py").stdout == "Wrote steps.py.\n"
    printed = run_in_fresh_process(kernel, "import steps; print(steps.f.run_sync())")
    assert printed == "[1, 'x', 3, 1, 'x', 3]\n"


def test_a_secret_deep_in_data_is_left_behind(kernel):
    kernel.run("rows = [*range(1500), {'password': 'hunter2'}]\nloop = []\nloop.append(loop)")
    kernel.run("%%agent deep()\nrows, loop")
    assert "loop (list), rows (list)" in kernel.run("%agent_export deep").stdout
    assert "hunter2" not in (kernel.folder / "deep.py").read_text()


def test_a_live_history_is_named_as_copied_and_a_database_url_is_left_behind(kernel):
    kernel.run("history, token, url = [], 'ETH', 'postgres://ann:swordfish@localhost/shop'")
    kernel.run("history += [{'role': 'user', 'content': 'My card is 4242.'}] * 2")
    kernel.run("%%agent support()\nhistory, token, url")
    said = kernel.run("%agent_export support").stdout
    assert "share it: history (2 items), token." in said and "supply them: url (str)" in said
    assert "swordfish" not in (kernel.folder / "support.py").read_text()


def test_what_came_by_a_star_is_imported_by_its_public_path(kernel):
    kernel.run("from rejelly_nb.models import *\nfrom rejelly_nb.policy import *")
    kernel.run("from pandas import *")
    kernel.run("%%agent uses()\nMockModel, Usage, execute_turn, DataFrame")
    kernel.run("%agent_export uses")
    assert {
        "from pandas import DataFrame",
        "from rejelly_nb.models import Usage",
        "from rejelly_nb.policy import execute_turn",
        "from rejelly_nb.testing import MockModel",
    } <= set((kernel.folder / "uses.py").read_text().splitlines())


def test_a_child_has_the_notebooks_model_unless_its_caller_has_another(kernel):
    kernel.run("usual = MockModel('usual')")
    kernel.run("%model usual")
    kernel.run("%%prompt child()\nHello")
    kernel.run("%%agent parent()\nawait child()")
    kernel.run("%agent_export parent family.py")
    code = (
        "from family import *; other = parent.fork(model=MockModel('other'));"
        "print(child.run_sync(), parent.run_sync(), other.run_sync())"
    )
    assert run_in_fresh_process(kernel, code) == "usual usual other\n"


def test_two_names_for_one_history_stay_one_list(kernel):
    kernel.run("log = history = ['Hi']")
    kernel.run("%%agent talk()\nlog.append('Bye')\nhistory")
    kernel.run("%agent_export talk")
    printed = run_in_fresh_process(kernel, "from talk import *; print(talk.run_sync())")
    assert printed == "['Hi', 'Bye']\n"


@pytest.mark.parametrize(
    "rebinding",
    [
        "if True:\n    folder = Path('new')",
        "for folder in [Path('new')]: pass",
        "folder /= 'new'",
        "folder = await asyncio.sleep(0, Path('new'))",
    ],
)
def test_a_statement_that_no_longer_gives_a_name_its_value_is_not_exported(kernel, rebinding):
    kernel.run("from pathlib import Path\nfolder = Path('stale')")
    kernel.run(rebinding)
    kernel.run("%%agent where()\nstr(folder)")
    assert "supply them: folder (" in kernel.run("%agent_export where --force").stdout
    assert "stale" not in (kernel.folder / "where.py").read_text()


def test_a_local_of_the_same_name_leaves_the_export_alone(kernel):
    kernel.run("from pathlib import Path\nfolder = Path('kept')")
    kernel.run("[folder for folder in 'ab']\nif True:\n    def f(): folder = 1")
    kernel.run("%%agent where()\nstr(folder)")
    kernel.run("%agent_export where --force")
    assert run_in_fresh_process(kernel, "from where import *; print(where.run_sync())") == "kept\n"
