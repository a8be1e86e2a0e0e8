import pytest

SETUP = """\
def find_order(number): ...
finished, revenue = 3, 4
%equip_scope reviewer="Ada"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%%prompt f(review)\nRead {{ rev", ["revenue", "review", "reviewer"]),
        ("# A note\n%%prompt f(review) --run\n{{ x }} {% if review", ["review", "reviewer"]),
        ('%%prompt f(review) --system "Be {{review', ["review", "reviewer"]),
        ("%%prompt --tools fin", ["find_order"]),
        ("%%prompt --tools=len,fin", ["find_order"]),
        ("%%prompt --tools len, fin", ["find_order"]),
        ("%model openai:gpt-6-l", ["gpt-6-luna"]),
        ("%%agent f() --model=groq:openai/gpt-oss-1", ["openai/gpt-oss-120b"]),
        ("%model ollama:", [""]),
    ],
)
def test_tab_offers_only_what_fits(kernel, typed, offered):
    kernel.run(SETUP)
    assert sorted(kernel.complete(typed)) == offered


@pytest.mark.parametrize(
    ("typed", "word", "is_offered"),
    [
        ("%%agent f(ticket)\nequip_instruction(tic", "ticket", True),
        ("%%agent f()\nequip_budget(", "max_usd=", True),
        ("%%agent f()\nequip_tool(\n    g(')', [1]),\n    midd", "middleware=", True),
        ("%%agent f()\nequip_tool(tool(g, reu", "reuse=", True),
        ("%%agent f()\nequip_tool([g, midd", "middleware=", False),
        ("%%agent f()\nbox.equip_tool(g, midd", "middleware=", False),
        ("%%prompt f(review)\n{{ review }} rev", "review", False),
    ],
)
def test_tab_knows_where_the_cursor_is(kernel, typed, word, is_offered):
    assert (word in kernel.complete(typed)) == is_offered


def test_a_model_that_this_kernel_has_used_is_offered(kernel):
    kernel.run("m = MockModel('hi', id='qwen3:8b')\nm.provider = 'ollama'\n%model m")
    kernel.run("%%prompt\nHello")
    assert kernel.complete("%model ollama:") == ["qwen3:8b"]
    assert kernel.complete("%model ollama:qwen3:") == ["8b"]


def test_a_hook_has_help_unless_the_notebook_has_its_own_of_that_name(kernel):
    def help_on(name):
        [page] = kernel.run(f"{name}?").reply["payload"]
        return page["data"]["text/plain"]

    assert "middleware" in help_on("equip_tool")
    kernel.run("def equip_tool():\n    'My own.'")
    assert "My own." in help_on("equip_tool")
    assert "not found" in kernel.run("equip_nothing?").stdout
