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
