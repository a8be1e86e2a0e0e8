"""Images and PDFs in stored traces."""

import os
from base64 import b64encode
from pathlib import Path
from random import Random

import pytest
from pypdf import PdfWriter

from rejelly_nb import create_agent, equip_instruction, map_agent, prompt_agent
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.store import store as store_module
from rejelly_nb.store.redact import privacy
from rejelly_nb.store.store import open_store
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run
from tests.jobs.agents import texts

SIZE = 200_000


@create_agent(model=MockModel("Yes."))
async def ask(question: str, manual: Path | None = None):
    equip_instruction([manual, question] if manual else question)
    return await prompt_agent()


def noisy_pdf(path):
    writer = PdfWriter()
    writer.add_blank_page(595, 842)
    writer.add_attachment("noise", Random(path.name).randbytes(SIZE))
    writer.write(path)
    return path


def about(manuals):
    return [{"question": f"{at}?", "manual": manual} for at, manual in enumerate(manuals)]


def stored_bytes():
    open_store().file.compact()
    return Path(os.environ["REJELLY_HOME"], "store.sqlite").stat().st_size


def events_of(run_id):
    return str([event.data for event in load_run(run_id).events])


async def test_a_pdf_is_stored_once_however_many_rows_and_jobs_send_it(tmp_path):
    manual = noisy_pdf(tmp_path / "manual.pdf")
    for _ in range(2):
        out = await map_agent(ask, about([manual] * 10))
    assert SIZE < stored_bytes() < 2 * SIZE
    assert b64encode(manual.read_bytes()).decode() in events_of(out.run_id[9])
    open_store().clear()
    assert stored_bytes() < SIZE


async def test_no_pdf_is_stored_while_no_text_is(tmp_path, monkeypatch):
    monkeypatch.setattr(privacy, "keep_text", False)
    await map_agent(ask, about([noisy_pdf(tmp_path / "manual.pdf")]))
    assert stored_bytes() < SIZE


@pytest.mark.parametrize(
    "text", [*(";base64," + "B" * size for size in range(20_000, 20_004)), r";base64,\/#a1\/"]
)
async def test_text_that_only_looks_like_a_file_comes_back_as_it_was(text):
    out = await map_agent(ask, [text + "."])
    assert repr(text + ".") in events_of(out.run_id[0])


async def test_old_pdfs_make_room_but_not_one_that_is_still_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_TRACE_BYTES", 4 * SIZE)
    manual = noisy_pdf(tmp_path / "manual.pdf")
    jobs = [
        await map_agent(ask, about([manual, noisy_pdf(tmp_path / f"{name}.pdf")]))
        for name in texts(8)
    ]
    assert stored_bytes() < 6 * SIZE
    assert b64encode(manual.read_bytes()).decode() in events_of(jobs[-1].run_id[0])
    with pytest.raises(RunNotFoundError, match="newest"):
        load_run(jobs[0].run_id[1])


async def test_a_trace_whose_pdf_has_been_pruned_says_so(tmp_path):
    out = await map_agent(ask, about([noisy_pdf(tmp_path / "manual.pdf")]))
    open_store().file.erase(("DELETE FROM runs WHERE id LIKE '#%'", ()))
    with pytest.raises(RunNotFoundError, match="PDF of this run is no longer"):
        load_run(out.run_id[0])
