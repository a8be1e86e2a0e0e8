import re

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import create_agent, last_run

TAGS = re.compile(
    "p|strong|em|s|a|br|hr|ul|ol|li|h[1-6]|pre|code|blockquote|t(able|head|body|r|h|d)"
)
SPARSE_TABLE = "|a" * 250 + "\n" + "|-" * 250 + "\nx" * 250
ATTRIBUTES = {"class", "style", "href", "title", "target", "rel", "start"}


@create_agent
async def answers(value):
    return value


def shown(value):
    answers.run_sync(value)
    html = last_run()._repr_mimebundle_()["text/html"]
    return BeautifulSoup(html, "html.parser").select_one(".rj-answer")


def test_an_answer_is_drawn_as_markdown_with_its_raw_text_in_a_fold():
    text = "# Plan\n\n3. **a**\n4. [b](https://example.com)\n\n|x|\n|-:|\n|`1`|\n\n```py\n a<b\n```"
    answer = shown(text)
    assert answer.select_one("h1").text == "Plan"
    assert answer.select_one("ol[start='3'] strong").text == "a"
    assert answer.a["href"] == "https://example.com" and "noopener" in answer.a["rel"]
    assert "right" in answer.td["style"] and answer.pre.text == " a<b"
    assert answer.select_one("details .rj-raw-text").text == text


def test_the_text_fields_of_a_typed_answer_are_markdown_too():
    assert shown({"reply": "**a**", "tags": ["**b**"]}).select("strong")[0].text == "a"


@pytest.mark.parametrize(
    "text",
    [
        "$5 to $9",
        r"\(x\) and \[y\] at \\host",
        r"Delete C:\Users\ann\.cache\_old\*.tmp",
        r"Match ^\$\d+\.\d{2}\?$",
        r"$\{x\} \, 5\% \; \hat{a}_1 + \hat{b}_{2}$",
        "Write &lt; for <, and &#38; for &",
        "2*3*4, a*b*c and x**2 + y**2",
        "Call __init__ in __main__.py, or __set_name__",
        "<b onclick=x>a</b> <script>1</script> <!-- note -->",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/api/shutdown) <javascript:x>",
        "[1]: https://example.com",
    ],
)
def test_prices_paths_patterns_maths_html_and_unsafe_links_read_as_written(text):
    drawn = shown(f"{text}\n\n**end**").select_one(".rj-markdown")
    assert drawn.p.text == text and drawn.p.find() is None


def test_a_backslash_at_the_end_of_a_line_stays():
    drawn = shown("Run **it**: make \\\nall").select_one(".rj-markdown")
    assert drawn.p.text == "Run it: make \\all" and drawn.br


def test_an_image_is_a_link_that_loads_nothing():
    answer = shown("![chart](https://example.com/a.png?secret=1)")
    assert answer.img is None and answer.a.text == "[image: chart]"


@pytest.mark.parametrize(
    "text",
    [
        "Plain.\n  Indented.",
        "42.",
        '{"a": "__b__"}',
        ">" * 30 + " deep",
        "*a* " * 9_000,
        SPARSE_TABLE,
    ],
    ids=lambda text: text[:8],
)
def test_text_that_markdown_would_not_help_is_shown_as_it_is(text):
    answer = shown(text)
    assert answer.details is None and answer.select_one(".rj-text").text == text


BITS = ["[a](", "![", "](", ")", "http://x", '"', " onx=", "<", ">", "*", "`", "\n", "|", "-", "# "]


@given(st.lists(st.sampled_from([*BITS, "javascript:", "&#106;", "\\"]), max_size=30))
def test_any_text_gives_only_known_tags_and_attributes(bits):
    for tag in shown("**a** " + "".join(bits)).select(".rj-markdown *"):
        assert TAGS.fullmatch(tag.name) and set(tag.attrs) <= ATTRIBUTES
        assert tag.get("href", "http://").startswith("http://")
