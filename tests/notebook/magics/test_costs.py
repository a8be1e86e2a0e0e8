from tests.notebook.conftest import PRELUDE
from tests.support.kernel import start_kernel


def test_the_ledger_has_the_notebook_its_attributes_and_each_version_of_a_prompt(tmp_path):
    with start_kernel(tmp_path, JPY_SESSION_NAME="/home/ada/triage.ipynb") as kernel:
        kernel.run(
            "%load_ext rejelly_nb\nimport rejelly_nb as rj\n"
            "from rejelly_nb.testing import MockModel\n"
            "mock = MockModel('1').sequence('one')\n%model mock\n"
            "%config Rejelly.attributes = {'project': 'inbox'}"
        )
        for wording in ("Count", "Count", "Tally"):
            kernel.run(f"%%prompt ask(text) -> int\n{wording}: {{{{ text }}}}")
            kernel.run("await ask('a')")
        kernel.run("%config Rejelly.notebook = 'mine'\nawait rj.map_agent(ask, ['b'])")
        kernel.run("usage = rj.usage_frame(history=True)")
        assert kernel.eval("list(usage.notebook)") == str(["triage.ipynb"] * 4 + ["mine"])
        assert kernel.eval("set(usage['attr.project'])") == "{'inbox'}"
        assert kernel.eval("usage.prompt_version.factorize()[0].tolist()") == "[0, 0, 0, 1, 1]"
        assert kernel.eval("list(usage.outcome[:2])") == "['rejected', 'accepted']"
        refused = kernel.attempt("%config Rejelly.attributes = {'when': object()}")
        assert "attributes['when'] is of type object" in refused.error


def test_the_cache_saves_the_identical_requests_that_the_magic_shows(tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(PRELUDE)
        assert "no usage is recorded" in kernel.run("%costs").view["text/plain"]
        kernel.run("%%prompt ask(text)\n{{ text }}")
        for _ in range(3):
            kernel.run("await ask('a')")
        shown = kernel.run("%costs --since 1h --save week.html").view
        assert "Where to save: up to $0.0004, 67%" in shown["text/plain"]
        assert "Identical requests" in shown["text/html"]
        assert "Identical requests" in (tmp_path / "week.html").read_text("utf-8")
        kernel.run("%cache on")
        for _ in range(3):
            kernel.run("await ask('b')")
        assert "Cost report: $0.0008" in kernel.run("%costs --stores .").view["text/plain"]
        kernel.run("out = await rj.map_agent(ask, ['c'])")
        assert "Cost report: $0.0002" in kernel.run("%costs out").view["text/plain"]
        misuses = {"7d": "--since '7d'", "--stores no": "no store at", "absent": "absent"}
        for line, advice in misuses.items():
            error = kernel.attempt(f"%costs {line}").error
            assert error.startswith("UsageError: %costs") and advice in error
