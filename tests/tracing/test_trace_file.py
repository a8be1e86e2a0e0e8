import codecs
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from rejelly_nb import create_agent, equip_tool, last_run, prompt_chat, run_with, usage_frame
from rejelly_nb.errors import TraceFileError
from rejelly_nb.models import Price
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import load_run, restore_snapshot

shares_a_folder = settings(
    max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def weather(city: str):
    return f"Sunny in {city}\u2028☀"


@create_agent
async def forecaster(question):
    equip_tool(weather)
    return (await prompt_chat(question)).data


def record(question="Weather?"):
    model = MockModel("Sunny", price=Price(1, 2)).sequence(calls_tool("weather", city="Tromsø"))
    forecaster.fork(model=model).run_sync(question)
    return last_run()


@pytest.fixture
def path(tmp_path):
    record().save(path := tmp_path / "run.jsonl")
    return path


def test_a_loaded_run_has_the_same_value_frame_and_view(path):
    run, loaded = last_run(), load_run(path)
    assert (loaded.id, loaded.status, loaded.value) == (run.id, "ok", "Sunny")
    assert_frame_equal(usage_frame(loaded), usage_frame(run))
    assert "Tromsø" in loaded._repr_mimebundle_()["text/html"]


def test_a_loaded_run_replays_without_a_model_call(path):
    with run_with(model=(model := MockModel()), snapshot=restore_snapshot(load_run(path))):
        assert forecaster.run_sync("Weather?") == "Sunny"
    assert not model.calls


@shares_a_folder
@given(st.text(min_size=1))
def test_any_text_survives(tmp_path, question):
    (run := record(question)).save(tmp_path / "run.jsonl")
    loaded = load_run(tmp_path / "run.jsonl")
    assert loaded.trace.find("turn")[0].messages == run.trace.find("turn")[0].messages
    assert [event.trace for event in loaded.events] == [event.trace for event in run.events]


@shares_a_folder
@given(st.floats(0, 1))
def test_a_file_cut_anywhere_names_its_last_line(path, share):
    whole = path.read_bytes()
    kept = whole[: int(share * (len(whole) - 2))]
    (cut := path.with_name("cut.jsonl")).write_bytes(kept)
    with pytest.raises(TraceFileError, match=f"cut.jsonl, line {len(kept.splitlines()) or 1}: "):
        load_run(cut)


def test_a_file_cut_between_lines_is_noticed(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:4]))
    with pytest.raises(TraceFileError, match="line 4: the file is cut short here, after 3 of"):
        load_run(path)


def test_a_file_that_went_through_a_windows_editor_loads(path):
    events = load_run(path).events
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert load_run(path).events == events


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b'{"id": 1}\n', b"[]", b"\x89PNG\r\n\xff"])
def test_a_file_that_is_not_a_trace_says_so(path, content):
    path.write_bytes(content)
    with pytest.raises(TraceFileError, match="line 1: this is not the start of a trace"):
        load_run(path)


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (1, {"version": 2}, "of version 2. Upgrade"),
        (2, {"type": "agent:start"}, "begins with runWith:start"),
        (2, {"data": {}}, "has no 'name'"),
        (3, {"timestamp": "noon"}, "not a trace event"),
    ],
)
def test_a_damaged_line_is_named(path, number, change, message):
    lines = path.read_bytes().splitlines()
    lines[number - 1] = json.dumps(json.loads(lines[number - 1]) | change).encode()
    path.write_bytes(b"\n".join(lines))
    with pytest.raises(TraceFileError, match=f"line {number}: .*{message}"):
        load_run(path)


def test_two_traces_in_one_file_are_not_taken_for_one(path):
    whole = path.read_bytes()
    path.write_bytes(whole * 2)
    with pytest.raises(TraceFileError, match=f"line {len(whole.splitlines()) + 1}: the trace has"):
        load_run(path)


def test_a_save_that_fails_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before, run = path.read_bytes(), record("Another question")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        run.save(path)
    assert path.read_bytes() == before
    assert [file for file in path.parent.iterdir() if file.is_file()] == [path]


def test_saving_over_a_private_file_keeps_it_private(path):
    path.chmod(0o600)
    record().save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_saving_into_a_missing_folder_names_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*traces"):
        record().save(tmp_path / "traces" / "run.jsonl")
