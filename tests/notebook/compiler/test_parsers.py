"""Whatever is typed, a parser gives a result or a `UsageError`."""

import ast
import asyncio
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

from rejelly_nb.notebook.compiler.assignments import read_assignments
from rejelly_nb.notebook.compiler.header import AGENT_FLAGS, PROMPT_FLAGS, read_header
from rejelly_nb.notebook.compiler.source import function_source, plain_python
from rejelly_nb.notebook.magics.setup import BUDGET_FLAGS
from rejelly_nb.notebook.magics.traces import TRACE_FLAGS

PIECES = [*" \t,=#'\"()[]{}:*\\$?!%é\0\ud800\f", "a", "f(", "1", "1e308", "->", "lambda ", "def "]
PIECES += ["--run", "--out", " --budget ", "--clear", " --system ", "--", " a=", "(" * 300]
lines = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
pytestmark = pytest.mark.filterwarnings("ignore:.*invalid (escape|decimal)")
many = settings(max_examples=300)


@many
@given(lines)
def test_any_header_is_read_or_refused(line):
    with suppress(UsageError):
        assert isinstance(read_header(PROMPT_FLAGS, line).definition, ast.AsyncFunctionDef)


@many
@given(lines)
def test_any_amount_is_read_or_refused(line):
    with suppress(UsageError):
        cap = BUDGET_FLAGS.read(line).cap
        assert cap is None or cap.nano_usd >= 0


@many
@given(lines)
def test_any_assignments_are_read_as_a_dict_or_refused(line):
    with suppress(UsageError):
        source, _ = read_assignments("%equip_scope", line)
        assert source is None or isinstance(ast.parse(source, mode="eval").body, ast.Dict)


@many
@given(st.lists(st.sampled_from([*PIECES, "\n", "\n ", "%agent ", "%equip_scope "])).map("".join))
def test_any_body_becomes_python_or_is_refused(body):
    with suppress(UsageError, SyntaxError):
        python = plain_python(body)
        assert isinstance(ast.parse(python), ast.Module)


values = st.recursive(
    st.integers() | st.text(" =,#'\"aé-"), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)


@given(
    st.dictionaries(st.sampled_from(["a", "b2", "é", "clear"]), values, min_size=1),
    st.sampled_from([" ", ", ", ",", "\t"]),
    st.sampled_from(["=", " = "]),
)
def test_assignments_give_back_the_values_that_were_written(scope, between, equals):
    line = between.join(f"{name}{equals}{value!r}" for name, value in scope.items())
    assert eval(read_assignments("%equip_scope", f"{line} # z=1")[0]) == scope


STATEMENTS = [
    "x += 'é'",
    "x += '''a\n  b\n\n \nc'''",
    "x += f'''{len(x)}\n {x!r}\n'''",
    "x += 'a\\\n b'",
    "x += ('a'\n'b')  # note",
    "x += \\\n'\u2028\x1c\f'",
    "if x:\n\tx += '''\n\t'''\nelse:\n\tx += 'e'",
    "\fx += 'page'",
    "x += '''\n%agent f()\n!ls\n>>> 1'''",
    "  # an indented note",
    "",
]
ENDINGS = ["x", "(\nx\n)", "é = 'é'; x + é", "x, 1", "'''\n''' + x  # end", "x;"]


@given(st.lists(st.sampled_from(STATEMENTS)), st.sampled_from(ENDINGS), st.booleans())
def test_a_bodys_function_means_what_the_body_meant(statements, ending, with_a_magic):
    body = "\n".join(["x = ''", *statements, ending])
    *before, last = ast.parse(body).body
    exec(compile(ast.Module(before, []), "", "exec"), plain := {})
    typed = "%equip_scope a=1\n" * with_a_magic + body
    source = function_source(read_header(AGENT_FLAGS, "f()"), "f", plain_python(typed))
    exec(source, defined := {"equip_scope": dict})
    assert asyncio.run(defined["f"]()) == eval(ast.unparse(last), plain)
    assert source.count("\n") == typed.count("\n") + 2


@pytest.mark.parametrize("run", ['out.loc[0, "run_id"]', "C:\\runs\\a#1.jsonl"])
def test_an_expression_or_a_path_is_one_word_as_typed(run):
    assert TRACE_FLAGS.read(f"{run} --explore # note").run == run


def test_a_list_of_tools_may_have_spaces():
    assert PROMPT_FLAGS.read("--tools a, b --run").tools == "a,b"
