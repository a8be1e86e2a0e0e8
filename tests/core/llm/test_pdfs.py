from base64 import b64decode, b64encode
from pathlib import Path

import pytest
from PIL import Image

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_tool,
    last_run,
    map_agent,
    prompt_agent,
    run_with,
    tool_content,
)
from rejelly_nb.core.llm import pdfs
from rejelly_nb.errors import BudgetExceededError, InvalidContentError, ModelError
from rejelly_nb.models import OpenAIModel, Price
from rejelly_nb.templates import render_prompt
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import diff_runs, restore_snapshot
from tests.support.openai_server import Fail, Say, server  # noqa: F401
from tests.support.pdfs import pdf_bytes, save_pdf

ON_BOTH_APIS = pytest.mark.parametrize("api", ["chat", "responses"])


@pytest.fixture
def report(tmp_path):
    return save_pdf(tmp_path / "report.pdf", pages=3)


async def run(model, instruction="Go.", result=None, **options):
    def fetch():
        return result

    @create_agent
    async def reader():
        if result is not None:
            equip_tool(fetch)
        equip_instruction(instruction)
        return await prompt_agent()

    async with run_with(model=model, **options) as done:
        await reader()
    return done


async def sent(instruction):
    await run(model := MockModel("OK"), instruction)
    return model.calls[0].messages[0]["content"]


async def told(result):
    await run(model := MockModel("OK").sequence(calls_tool("fetch")), result=result)
    return model.calls[1].messages[-1]["content"]


def outline(parts):
    return [part.get("text") or part.get("document", {}).get("name", "image") for part in parts]


def url_of(path):
    return "data:application/pdf;base64," + b64encode(path.read_bytes()).decode()


async def test_a_path_goes_whole_with_its_name_and_pages(report):
    document = {"name": "report.pdf", "pages": 3, "url": url_of(report)}
    assert await sent(report) == await told(report) == [{"type": "document", "document": document}]


async def test_a_template_puts_it_where_it_is_printed(report):
    with run_with():
        parts = await sent(render_prompt("Read {{ path }} and sum up.", {"path": report}))
    assert outline(parts) == ["Read ", "report.pdf", " and sum up."]


async def test_a_tool_returns_it_among_parts_or_as_bytes_in_data(report):
    assert outline(await told(tool_content(["Here:", report]))) == ["Here:", "report.pdf"]
    data = {"logo": Image.new("RGB", (2, 2)), "file": report.read_bytes()}
    text = '{"logo":"[image 1]","file":"[document 1]"}'
    assert outline(await told(data)) == [text, "image", "document.pdf"]


async def test_openais_own_forms_of_a_file_are_read(report):
    file = {"filename": "report.pdf", "file_data": url_of(report)}
    forms = [{"type": "file", "file": file}, {"type": "input_file", **file}]
    assert await sent(forms) == await sent([report, report])


async def test_a_column_of_paths_is_paid_for_again_only_where_a_file_changed(tmp_path):
    model = MockModel(lambda call: str(call.messages[0]["content"][0]["document"]["pages"]))

    @create_agent(model=model)
    async def count(file: Path):
        equip_instruction(file)
        return await prompt_agent()

    names = [str(save_pdf(tmp_path / f"{n}.pdf", n)) for n in (1, 2)]
    await map_agent(count, names)
    save_pdf(Path(names[1]), 5)
    out = await map_agent(count, names)
    assert (list(out.iloc[:, 0]), len(model.calls)) == (["1", "5"], 3)


async def test_a_file_that_is_only_locked_against_editing_is_sent(tmp_path):
    path = save_pdf(tmp_path / "statement.pdf", 2, user_password="", owner_password="bank")
    assert (await sent(path))[0]["document"]["pages"] == 2


async def test_a_small_flaw_is_passed_over_in_silence(tmp_path, caplog):
    (path := tmp_path / "scan.PDF").write_bytes(b"\n\n" + pdf_bytes(2))
    assert (await sent(path))[0]["document"]["pages"] == 2
    assert not caplog.records


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "can't be read as a PDF"),
        (lambda: b"<html>Sign in</html>", "can't be read as a PDF"),
        (lambda: pdf_bytes(3)[:300], "can't be read as a PDF"),
        (lambda: pdf_bytes(0), "has no pages"),
        (lambda: pdf_bytes(user_password="secret"), "needs a password"),
        (lambda: pdf_bytes(pdfs.MAX_PDF_PAGES + 1), "has 1,001 pages, and a PDF may have 1,000"),
        (lambda: b"%PDF-" + bytes(51 * 2**20), "has 51.0 MB, and a PDF may have 50"),
    ],
)
async def test_one_that_no_model_could_read_is_refused_by_name(tmp_path, make, message):
    (path := tmp_path / "bad.pdf").write_bytes(make())
    with pytest.raises(InvalidContentError, match=f"bad.pdf {message}"):
        await sent(path)


@ON_BOTH_APIS
async def test_a_server_gets_it_as_a_file_from_a_prompt_and_from_a_tool(server, api, tmp_path):  # noqa: F811
    server.script(Say(calls=[("fetch", {})]))
    first, second = save_pdf(tmp_path / "a.pdf"), save_pdf(tmp_path / "scan", 2)
    await run(server.model(api=api), first, second)
    messages = server.requests[1].messages
    parts = [messages[0]["content"][0], messages[-1]["content"][1]]
    files = [part.get("file", part) for part in parts]
    assert {part["type"] for part in parts} == {"file" if api == "chat" else "input_file"}
    assert [file["filename"] for file in files] == ["a.pdf", "scan.pdf"]
    assert b64decode(files[1]["file_data"].partition(",")[2]) == second.read_bytes()


async def test_a_cap_reserves_by_pages(server, tmp_path):  # noqa: F811
    model = server.model(price=Price(1, 0))
    await run(model, save_pdf(tmp_path / "short.pdf", 10), budget=0.1)
    with pytest.raises(BudgetExceededError):
        await run(model, save_pdf(tmp_path / "long.pdf", 13), budget=0.1)
    assert len(server.requests) == 1


async def test_a_servers_bare_refusal_is_explained(server, report):  # noqa: F811
    server.default = Fail(400, "invalid message format")
    with pytest.raises(ModelError, match=r"has a PDF \(report.pdf, 3 pages\).*extract_text"):
        await run(server.model(), report)
    with pytest.raises(ModelError, match=r"invalid message format\.$"):
        await run(server.model())


async def test_it_is_not_sent_to_an_endpoint_that_would_ignore_it(report):
    with pytest.raises(ModelError, match="would answer without reading the PDF"):
        await run(OpenAIModel("anthropic:claude-haiku-4-5"), report)


async def test_the_local_model_refuses_it(report):
    with pytest.raises(ModelError, match=r"reads only text.*report\.pdf"):
        await run("local", report)


async def test_views_show_its_name_and_pages_and_none_of_its_bytes(report):
    await run(MockModel("OK").sequence(calls_tool("fetch")), ["Sum up. " * 9_000, report], report)
    shown = last_run()._repr_mimebundle_()
    assert "fetch() → report.pdf, 3 pages" in shown["text/plain"]
    assert shown["text/html"].count("[report.pdf, 3 pages]") >= 2
    assert "JVBER" not in shown["text/html"]


async def test_a_snapshot_replays_it_and_a_diff_sees_an_edit(report):
    first = await run(MockModel("OK").sequence(calls_tool("fetch")), report, report)
    again = await run(MockModel(), report, report, snapshot=restore_snapshot(first))
    assert again.usage.call_count == 0
    edited = await run(MockModel("OK"), save_pdf(report, 4))
    assert "report.pdf, 4 pages" in diff_runs(first, edited)._repr_mimebundle_()["text/plain"]
