def sent(kernel):
    return kernel.run("print(echo.calls[-1].input, end='')").stdout


def test_names_come_from_parameters_then_the_scope_then_the_notebook(kernel):
    kernel.run("a = b = c = 'variable'\n%equip_scope a='scope' b='scope'")
    kernel.run("%%prompt ask(a)\n{{ a }} {{ b }} {{ c }}")
    kernel.run("c = 'edited'")
    assert kernel.eval("%agent ask('parameter')") == "'parameter scope edited'"


def test_the_text_is_sent_as_typed(kernel):
    text = '>>> 1 + 1\n... {"a": {"b": [1]}} {#id} $x %s \\n\n  indented\nIn [1]: x'
    kernel.run(f"%%prompt\n{text}\n")
    assert sent(kernel) == text


def test_values_are_never_read_as_templates(kernel):
    kernel.run("hostile = '{{ secret }} {% for %}'; secret = 'leak'")
    kernel.run("%%prompt\n{{ hostile }}")
    assert sent(kernel) == "{{ secret }} {% for %}"


def test_an_unknown_name_is_an_error_before_any_call(kernel):
    assert "'nobody' is undefined" in kernel.attempt("%%prompt\nHi {{ nobody }}").error
    assert "Line 2 of the prompt" in kernel.attempt("%%prompt\nok\n{{ 1 + }}").error
    assert kernel.eval("len(echo.calls)") == "0"


def test_a_frame_or_array_is_rendered_whole_or_refused(kernel):
    kernel.run("import numpy as np, pandas as pd\ndf = pd.DataFrame({'n': range(500)})")
    kernel.run("%%prompt\n{{ df }} {{ np.arange(2000) }}")
    assert "\n250,250\n" in sent(kernel) and ",1000," in sent(kernel)
    assert "50,000 cells" in kernel.attempt("%%prompt\n{{ np.arange(50000) }}").error


def test_an_image_is_sent_as_an_image(kernel):
    kernel.run("import PIL.Image\npicture = PIL.Image.new('RGB', (8, 8))")
    kernel.run("%%prompt\nBefore {{ picture }} after")
    kinds = kernel.eval("[part['type'] for part in echo.calls[-1].messages[0]['content']]")
    assert kinds == "['text', 'image', 'text']"


def test_the_header_gives_the_schema_the_system_prompt_and_the_tools(kernel):
    kernel.run(
        "def double(n: int): return 2 * n\ndef other(): pass\n"
        "m = MockModel(lambda c: c.messages[-1]['content']).sequence(calls_tool('double', n=4))"
    )
    header = '%%prompt -> int --model m --tools double,other --system "You are #{{ 1 + 1 }}."'
    assert kernel.eval(f"{header}\nDouble four.") == "8"
    assert kernel.eval("m.calls[0].messages[0]['content']") == "'You are #2.'"


def test_a_name_of_pythons_or_jinjas_own_is_not_taken_for_a_value(kernel):
    assert "'input' is undefined" in kernel.attempt("%%prompt\n{{ input }}").error
    assert "function or class `estimate`" in kernel.attempt("%%prompt\n{{ estimate }}").error
    kernel.run("%%prompt ask(namespace)\n{% for _ in range(2) %}{{ namespace }}{% endfor %}")
    assert kernel.eval("%agent ask('ab')") == "'abab'"


def test_escapes_in_the_system_prompt_are_read_as_in_python(kernel):
    kernel.run(r"""%%prompt --system "one\ntwo \"2\" C:\\new \d {{ 'a\\n' }}" """ + "\nHi")
    system = kernel.run("print(echo.calls[-1].messages[0]['content'], end='')").stdout
    assert system == 'one\ntwo "2" C:\\new \\d a\\n'


def test_a_variable_in_single_braces_is_pointed_out_before_any_call(kernel):
    kernel.run("text = row = 'x'\n%equip_scope company='Acme'")
    for name in ("text", "company", "row['a'].b"):
        assert f"Write {{{{ {name} }}}}" in kernel.attempt(f"%%prompt\nOn {{{name}}}").error
    assert kernel.eval("len(echo.calls)") == "0"
    kernel.run("%%prompt\n{% raw %}{text}{% endraw %} {other} \\frac{text}{row}")
    assert sent(kernel) == "{text} {other} \\frac{text}{row}"
