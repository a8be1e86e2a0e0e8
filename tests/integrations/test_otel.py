"""Spans as a collector gets them: through the real OTLP exporter, on loopback."""

import asyncio
import json
import socket
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from rejelly_nb import (
    create_agent,
    embed,
    equip_instruction,
    equip_system,
    equip_tool,
    equip_trace_attr,
    expect_validator,
    last_run,
    map_agent,
    prompt_agent,
    record_tool_usage,
    run_with,
)
from rejelly_nb.errors import AttemptsExhaustedError, ModelError
from rejelly_nb.integrations.otel import enable_otel
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import restore_snapshot
from tests.support.pdfs import save_pdf

ERROR = 2


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


def value_of(any_value):
    value = getattr(any_value, kind := any_value.WhichOneof("value"))
    return [value_of(item) for item in value.values] if kind == "array_value" else value


def provider_for(port, **options):
    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces", **options)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


class Collector:
    def __init__(self, server):
        self.bodies = server.bodies = []
        self.provider = provider_for(server.server_port)
        self.tracer = self.provider.get_tracer("test")

    def spans(self, name=""):
        self.provider.force_flush()
        by_id = {
            span.span_id: SimpleNamespace(
                raw=span, attributes={a.key: value_of(a.value) for a in span.attributes}
            )
            for body in self.bodies
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        }

        def path(span):
            parent = by_id.get(span.raw.parent_span_id)
            return [*(path(parent) if parent else ()), span.raw.name]

        for span in by_id.values():
            span.path = path(span)
        return [span for span in by_id.values() if span.raw.name.startswith(name)]


@pytest.fixture
def collector(caplog):
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        collector = Collector(server)
        collector.disable = enable_otel(collector.provider)
        yield collector
        enable_otel(collector.provider)()
        collector.provider.shutdown()
        server.shutdown()
    assert not caplog.get_records("call")  # the bus and the SDK only log their failures


def find_order(order_id: str):
    """Look an order up."""
    return f"{order_id} is PRIVATE"


def make_agent(tool=find_order, **model_options):
    def reply(call):
        answered = call.messages[-1]["role"] == "tool"
        return "PRIVATE reply" if answered else calls_tool(tool.__name__, order_id="PRIVATE-7")

    @create_agent(model=MockModel(reply, **model_options))
    async def triage(ticket="PRIVATE ticket", **tags):
        equip_trace_attr(tags)
        equip_system("PRIVATE system")
        equip_instruction(ticket)
        equip_tool(tool)
        return await prompt_agent()

    return triage


async def test_a_run_joins_the_callers_trace_and_a_tools_spans_nest_under_it(collector):
    def query(order_id: str):
        with collector.tracer.start_as_current_span("SELECT"):
            return "row"

    with collector.tracer.start_as_current_span("request") as request:
        await make_agent(query)()
        assert trace.get_current_span() is request
    assert collector.spans("SELECT")[0].path == [
        *("request", "invoke_workflow triage", "invoke_agent triage", "generation 1"),
        *("prompt_agent", "tools 1", "execute_tool query", "SELECT"),
    ]
    assert [span.path[-2] for span in collector.spans("chat mock")] == ["turn 1", "turn 2"]
    assert len({span.raw.trace_id for span in collector.spans()}) == 1


async def test_an_agent_called_inside_a_users_span_nests_under_that_span(collector):
    @create_agent
    async def parent():
        with collector.tracer.start_as_current_span("step"):
            await make_agent()()

    await parent()
    assert collector.spans("invoke_agent triage")[0].path[-3:-1] == ["generation 1", "step"]


async def test_a_run_joins_a_trace_that_is_given_by_its_ids(collector):
    async with run_with(trace={"trace_id": "ab" * 16, "parent_span_id": "cd" * 8}):
        await make_agent()()
    assert {span.raw.trace_id.hex() for span in collector.spans()} == {"ab" * 16}
    assert collector.spans("invoke_workflow")[0].raw.parent_span_id.hex() == "cd" * 8


async def test_concurrent_runs_keep_their_spans_apart(collector):
    await asyncio.gather(*(make_agent(delay=0.01)() for _ in range(5)))
    sizes = Counter(span.raw.trace_id for span in collector.spans())
    assert list(sizes.values()) == [last_run().trace.size] * 5


async def test_a_jobs_rows_nest_under_it(collector):
    out = await map_agent(make_agent(price=Price(1, 2)), ["a", "b", "c"], reuse=False)
    chats = collector.spans("chat")
    assert len(chats) == 6 and len({span.raw.trace_id for span in collector.spans()}) == 1
    spent = sum(span.attributes["rejelly.cost_usd"] for span in chats)
    assert spent == pytest.approx(out.run_cost_usd.sum())


async def test_tokens_and_costs_add_up_to_the_runs_own(collector):
    def search(order_id: str):
        record_tool_usage("search", costs={"micro_usd": 500, "credits": 2})

    await make_agent(search, usage=Usage(100, 20, cache_read_tokens=60), price=Price(1, 2))()
    first, second = (span.attributes for span in collector.spans("chat"))
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "mock",
        "gen_ai.request.model": "mock",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.response.finish_reasons": ["tool_calls"],
    }
    assert first.items() >= expected.items()
    assert second["gen_ai.response.finish_reasons"] == ["stop"]
    assert collector.spans("execute_tool")[0].attributes["rejelly.cost_credits"] == 2
    total = sum(span.attributes.get("rejelly.cost_usd", 0) for span in collector.spans())
    assert total == pytest.approx(last_run().usage.cost_usd) and total > 0.0005


async def test_an_unknown_cost_is_left_out(collector):
    await make_agent(price=None)()
    assert ["rejelly.cost_usd" in span.attributes for span in collector.spans("chat")] == [
        False
    ] * 2


async def test_a_reused_reply_is_no_model_call(collector):
    agent = make_agent(price=Price(1, 2))
    await agent()
    spent = last_run().usage.cost_usd
    async with run_with(snapshot=restore_snapshot(last_run())):
        await agent()
    assert len(collector.spans("chat")) == 2
    saved = [span.attributes.get("rejelly.saved_usd", 0) for span in collector.spans("turn")]
    assert sum(saved) == pytest.approx(spent)


async def test_trace_attributes_of_any_json_type_arrive(collector):
    await make_agent()(
        customer="acme", ids=[1, 2], mixed=[1, "a"], deep={"a": 1}, big=2**70, no=None
    )
    tags = {"customer": "acme", "ids": [1, 2], "mixed": '[1,"a"]', "deep": '{"a":1}'}
    for span in (*collector.spans("invoke_agent"), collector.spans("chat")[0]):
        assert span.attributes.items() >= {**tags, "big": str(2**70)}.items()
        assert "no" not in span.attributes


async def test_failed_tools_and_attempts_are_errors_and_what_recovered_is_not(collector):
    def broken(order_id: str):
        raise KeyError(order_id)

    agent = make_agent(broken)
    agent.config.model.sequence(ModelError("Busy", retries=1, retry_after=0))
    await agent()
    failed = [span for span in collector.spans() if span.raw.status.code == ERROR]
    assert [(span.raw.name, span.attributes["error.type"]) for span in failed] == [
        ("chat mock", "ModelError"),
        ("execute_tool broken", "KeyError"),
    ]


async def test_a_cancelled_run_ends_all_its_spans(collector):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(make_agent(delay=60)(), 0.05)
    statuses = [span.attributes["rejelly.status"] for span in collector.spans()]
    assert statuses == ["cancelled"] * last_run().trace.size


@pytest.mark.parametrize("content", [False, True])
async def test_text_leaves_only_with_content_on_even_in_errors(collector, content):
    @create_agent(model=MockModel("PRIVATE reply"), max_retries=0)
    async def picky():
        equip_instruction(await make_agent()())
        expect_validator(lambda answer: f"{answer} won't do")
        await prompt_agent()

    enable_otel(collector.provider, content=content)
    with pytest.raises(AttemptsExhaustedError):
        await picky()
    (root,) = collector.spans("invoke_workflow")
    assert root.raw.status.message.startswith("AttemptsExhaustedError")
    assert (b"PRIVATE" in b"".join(collector.bodies)) == content


async def test_content_takes_the_conventions_form(collector):
    enable_otel(collector.provider, content=True)
    await make_agent()()
    chat, tool = (
        collector.spans("chat")[1].attributes,
        collector.spans("execute_tool")[0].attributes,
    )
    system, user, call, result = json.loads(chat["gen_ai.input.messages"])
    assert (system["role"], user["parts"]) == (
        "system",
        [{"type": "text", "content": "PRIVATE ticket"}],
    )
    assert call["parts"][0]["arguments"] == {"order_id": "PRIVATE-7"}
    assert result["parts"][0]["id"] == call["parts"][0]["id"] == tool["gen_ai.tool.call.id"]
    assert (
        result["parts"][0]["response"] == tool["gen_ai.tool.call.result"] == "PRIVATE-7 is PRIVATE"
    )
    (reply,) = json.loads(chat["gen_ai.output.messages"])
    assert (reply["parts"][0]["content"], reply["finish_reason"]) == ("PRIVATE reply", "stop")


async def test_turning_it_off_in_mid_run_ends_the_open_spans_and_starts_no_more(collector):
    @create_agent
    async def quitter():
        collector.disable()
        await make_agent()()

    await quitter()
    await make_agent()()
    assert len(collector.spans()) == 3
    assert not trace.get_current_span().get_span_context().is_valid


async def test_a_run_ends_while_a_dead_collector_still_holds_an_export():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        provider = provider_for(mute.getsockname()[1], timeout=1)
        disable = enable_otel(provider)
        await make_agent()()
        flush = Thread(target=provider.force_flush)
        flush.start()
        with mute.accept()[0]:
            assert await make_agent()() == "PRIVATE reply"
            assert flush.is_alive()
        disable()
    provider.shutdown()
    flush.join()


async def test_a_request_for_embeddings_has_the_conventions_name_and_no_text(collector):
    await embed(["a private text"], MockModel(price=Price(1, 0)))
    [span] = collector.spans("embeddings")
    assert span.path == ["invoke_workflow embed", "embed", "embeddings mock"]
    assert span.attributes["gen_ai.operation.name"] == "embeddings"
    assert span.attributes["gen_ai.usage.input_tokens"] == 4
    assert b"private" not in b"".join(collector.bodies)


async def test_a_pdf_is_exported_as_its_name_and_pages(collector, tmp_path):
    @create_agent(model=MockModel("OK"))
    async def read():
        equip_instruction(save_pdf(tmp_path / "terms.pdf", 2))
        return await prompt_agent()

    enable_otel(collector.provider, content=True)
    await read()
    [span] = collector.spans("chat")
    assert "[terms.pdf, 2 pages]" in span.attributes["gen_ai.input.messages"]


async def test_every_request_of_a_long_embedding_is_exported_with_its_cost(collector):
    model = MockModel(price=Price(1, 0))
    await embed([f"text {n}" for n in range(2_100)], model)
    spans = collector.spans("embeddings")
    assert len(spans) == len(model.embedded) > 1
    cost = sum(span.attributes["rejelly.cost_usd"] for span in spans)
    assert cost == pytest.approx(last_run().usage.cost_usd)
    assert not any(span.raw.events for span in collector.spans("embed"))
