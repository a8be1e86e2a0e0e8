import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, write_notebook

ANSWER = """\
## Order A-17

It is **lost**. A new one costs $5 to $9, or \\(x\\). See [the policy](https://example.com/policy).

1. Refund it with `refund()`
2. Send it again
   - by post

| Option | Days |
|---|--:|
| Refund | 3 |
| Resend | 12 |

```python
refund("A-17", reason="The parcel was lost on its way, and the customer has waited long enough")
```

> <img src=http://127.0.0.1:9/a onerror='document.title=1'> ![map](http://127.0.0.1:9/b)
"""
SETUP = f"""\
%load_ext rejelly_nb
from rejelly_nb.models import Price
from rejelly_nb.testing import MockModel, calls_tool
def reply(call):
    if call.messages[-1]["role"] == "tool":
        return {ANSWER!r}
    if "A-17" in call.input:
        return calls_tool("find_order", order_id="A-17")
    return "I have heard " + ", ".join(m["content"] for m in call.messages if m["role"] == "user")
m = MockModel(reply, price=Price(1, 10))
slow = MockModel({ANSWER!r} + "\\nword" * 5_000, chunk_delay=0.02)
%model m
def find_order(order_id: str):
    return "lost"
"""
SHOWS_ITS_END = """box =>
    box.firstChild.getBoundingClientRect().bottom <= box.getBoundingClientRect().bottom"""
CELLS = [
    SETUP,
    "%%prompt support(message) --tools find_order\n{{ message }}",
    "%%chat support\nWhere is A-17?",
    "%%chat support\nRefund it.",
    "%%chat support\nThanks.",
    "%chat support",
]


@pytest.fixture(scope="module")
def lab(empty_lab, folder):
    write_notebook(folder / "chat.ipynb", *CELLS)
    empty_lab.open_another("chat.ipynb")
    empty_lab.run_all()
    return empty_lab


def assert_reads_as_markdown(view):
    drawn = view.locator(".rj-markdown").first
    expect(drawn.locator("strong")).to_have_text("lost")
    expect(drawn).to_contain_text("costs $5 to $9, or \\(x\\).")
    expect(drawn.get_by_role("cell", name="12")).to_be_visible()
    expect(drawn.get_by_role("link", name="the policy")).to_have_attribute("target", "_blank")
    assert view.locator("img, script, mjx-container, .MathJax").count() == 0
    expect(view.locator(".rj-raw-text").first).to_be_hidden()
    view.get_by_text("Raw", exact=True).first.click()
    expect(view.locator(".rj-raw-text").first).to_contain_text(
        "It is **lost**", use_inner_text=True
    )


def assert_is_the_transcript(view):
    expect(view.locator(".rj-message")).to_have_text(["Where is A-17?", "Refund it.", "Thanks."])
    assert_reads_as_markdown(view)
    turn = view.locator("summary", has_text="Turn 1 · trace")
    expect(turn).to_contain_text("$0.00")
    turn.click()
    expect(view.locator("summary", has_text="→ lost").first).to_be_visible()


def test_a_message_is_not_coloured_as_python(lab):
    expect(lab.cell(2).locator(".rjp-token-name")).to_have_text("support")
    expect(lab.cell(2).locator(".cm-line").last.locator("span")).to_have_count(0)


def test_an_answer_is_markdown_and_its_trace_is_a_click_away(lab):
    assert_reads_as_markdown(view := lab.view(2))
    expect(view.locator(".rj-markdown").first).to_be_hidden()
    expect(view.locator(".rj-trace")).to_be_hidden()
    view.get_by_text("Trace and usage").click()
    expect(view.locator(".rj-trace")).to_be_visible()


def test_after_a_second_run_all_the_transcript_reads_live_untrusted_and_as_a_file(
    lab, folder, browser
):
    lab.run_all()
    assert_is_the_transcript(lab.view(5))
    lab.save()
    saved = nbformat.read(folder / "chat.ipynb", 4)
    saved.cells = saved.cells[2:]  # a changed notebook is not trusted
    nbformat.write(saved, folder / "untrusted.ipynb")
    stranger = Lab(browser, lab.url, width=520)
    stranger.open("untrusted.ipynb", kernel=False, workspace="stranger")
    assert_is_the_transcript(stranger.view(3))
    assert stranger.cell(3).locator("style").count() == 0 and not stranger.outside
    assert stranger.view(3).evaluate("view => view.scrollWidth <= view.clientWidth")

    execute(lab, "chat = %chat support\nchat.save('chat.html')")
    stranger.page.goto((folder / "chat.html").as_uri())
    assert_is_the_transcript(stranger.page.locator(".rj-view"))
    stranger.page.close()


def execute(lab, code):
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    lab.page.evaluate(f"async code => {{ await {kernel}.requestExecute({{code}}).done; }}", code)


def test_a_reply_streams_as_markdown_and_stop_leaves_the_conversation(lab):
    execute(lab, "%model slow")
    lab.run_cell(3, wait=False)
    expect(lab.view(3).locator(".rj-markdown strong").first).to_have_text("lost")
    box = lab.view(3).locator(".rj-answer")
    expect(box).to_contain_text("word" * 30)
    assert box.evaluate(SHOWS_ITS_END)
    lab.view(3).get_by_role("button", name="Stop").click()
    expect(lab.view(3).locator(".rj-top")).to_contain_text("Stopped")
    execute(lab, "%model m")
    lab.run_cell(5)
    expect(lab.view(5).locator(".rj-message")).to_have_count(3)


def test_deleting_a_cell_takes_its_turn_out(lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 3")
    lab.command("notebook:delete-cell")
    lab.run_cell(3)
    expect(lab.view(3).locator(".rj-said")).to_have_text("I have heard Where is A-17?, Thanks.")
