"""What `equip_mcp` does with a server, wherever it runs. These servers run in this process."""

import io
import json
import re

import pytest
from mcp import Client, types
from mcp.server import MCPServer, Server
from PIL import Image

from rejelly_nb import (
    create_agent,
    equip_instruction,
    expect_resource,
    last_run,
    prompt_agent,
    prompt_chat,
    reborn,
    run_with,
)
from rejelly_nb.errors import McpServerError, McpToolNotFoundError
from rejelly_nb.integrations.mcp import equip_mcp
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import restore_snapshot
from tests.integrations.shop_server import make_shop


@pytest.fixture
def shop(tmp_path):
    return make_shop(tmp_path)


@create_agent
async def clerk(server, **options):
    await equip_mcp(server, **options)
    equip_instruction("Help.")
    return await prompt_agent()


async def told(server, *replies, **options):
    """The last request that a model with these replies gets."""
    model = MockModel("Done").sequence(*replies)
    await clerk.fork(model=model)(server, **options)
    return model.calls[-1]


def names_in(request):
    return [spec["name"] for spec in request.options.tools]


def paged_server(names, asked):
    """One tool a page. Each answers with its own name and its arguments, as structured content."""

    async def list_tools(context, params):
        asked.append(at := int(params.cursor or 0) if params else 0)
        found = types.Tool(name=names[at], input_schema={"type": "object"})
        more = str(at + 1) if at + 1 < len(names) else None
        return types.ListToolsResult(tools=[found], next_cursor=more)

    async def call_tool(context, params):
        return types.CallToolResult(content=[], structured_content={params.name: params.arguments})

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


async def test_the_model_sees_the_chosen_tools_under_their_namespace_and_gets_results(shop):
    call = calls_tool("shop_find_order", order_id="A17")
    request = await told(shop, call, namespace="shop", tools=["find_order"])
    (spec,) = request.options.tools
    assert (spec["name"], spec["description"]) == ("shop_find_order", "Look an order up by its id.")
    assert spec["parameters"]["required"] == ["order_id"]
    assert request.messages[-1]["content"] == "shipped"


async def test_a_missing_tool_fails_before_any_token_is_spent(shop):
    model = MockModel("Done")
    with pytest.raises(McpToolNotFoundError, match=r"no tool 'refund'. Choose from: find_order, "):
        await clerk.fork(model=model)(shop, tools="refund")
    assert not model.calls


async def test_an_image_result_reaches_the_model(shop):
    text, image = (await told(shop, calls_tool("photo"))).messages[-1]["content"]
    assert text == {"type": "text", "text": "The parcel:"}
    assert image["image"]["url"].startswith("data:image/png;base64,iVBOR")


async def test_a_tools_error_is_a_tool_error(shop):
    request = await told(shop, calls_tool("find_order", order_id="Z9"))
    report = json.loads(request.messages[-1]["content"])
    assert report["error"] is True and "No order Z9." in report["message"]
    assert [span.status for span in last_run().trace.find("tool:call")] == ["error"]


async def test_middleware_wraps_the_servers_tools(shop):
    async def mend(ctx, next):
        ctx.input["order_id"] = ctx.input["order_id"].upper()
        return await next()

    request = await told(shop, calls_tool("find_order", order_id="a17"), middleware=[mend])
    assert request.messages[-1]["content"] == "shipped"


async def test_pages_are_followed_once_and_again_only_on_refresh():
    names, asked, model = ["a", "b"], [], MockModel("Done")
    server = paged_server(names, asked)

    @create_agent(model=model)
    async def agent(generation=1):
        await equip_mcp(server, refresh=generation == 3)
        await prompt_chat("Help.")
        names.append(f"new{generation}")
        return reborn(generation=generation + 1) if generation < 3 else None

    await agent()
    assert [*map(names_in, model.calls)] == [["a", "b"], ["a", "b"], ["a", "b", "new1", "new2"]]
    assert asked == [0, 1, 0, 1, 2, 3]


async def test_a_list_without_end_is_refused():
    with pytest.raises(McpServerError, match="lists tools without end"):
        await told(paged_server(["same"] * 1_001, []))


async def test_names_that_model_servers_refuse_are_respelled_and_stay_distinct():
    names = ["files.read", "a.b", "a_b", "x" * 70 + "1", "x" * 70 + "2"]
    request = await told(paged_server(names, []), calls_tool("files_read", name="n", self=1))
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names_in(request))
    assert len(set(names_in(request))) == len(names)
    assert json.loads(request.messages[-1]["content"]) == {"files.read": {"name": "n", "self": 1}}


async def test_two_servers_can_be_equipped_together(shop):
    model = MockModel("Done").sequence([calls_tool("find_order", order_id="A17"), calls_tool("a")])

    @create_agent(model=model)
    async def agent():
        await equip_mcp(shop)
        await equip_mcp(paged_server(["a"], []))
        await prompt_chat("Help.")

    await agent()
    assert [said["content"] for said in model.calls[1].messages[-2:]] == ["shipped", '{"a":{}}']


async def test_a_child_uses_the_connection_that_its_parent_exposes():
    asked = []

    @create_agent
    async def parent():
        server = await equip_mcp(paged_server(["a"], asked), tools=[], expose="tools")
        return server, await child()

    @create_agent
    async def child():
        return await told(expect_resource("tools"), calls_tool("a"))

    server, request = await parent()
    assert (request.messages[-1]["content"], asked) == ('{"a":{}}', [0])
    with pytest.raises(McpServerError, match="connection is closed"):
        await server.call_tool("a")


async def test_a_client_that_the_user_connected_is_left_open(shop):
    async with Client(shop) as client:
        assert "find_order" in names_in(await told(client))
        assert not (await client.call_tool("pid")).is_error


async def test_resources_and_prompts_are_there_on_request(shop):
    @create_agent
    async def agent():
        server = await equip_mcp(shop, tools=[])
        for resource in await server.list_resources():
            equip_instruction(await server.read_resource(resource.uri))
        (prompt,) = await server.list_prompts()
        await prompt_chat(await server.get_prompt(prompt.name, days=3))
        await server.read_resource("docs://nothing")

    model = MockModel("Sorry")
    with pytest.raises(McpServerError, match="did not read docs://nothing"):
        async with run_with(model=model):
            await agent()
    returns, logo, terms = model.calls[0].messages[0]["content"]
    assert (returns["text"], logo["type"]) == ("Returns take 30 days.", "image")
    assert (terms["document"]["name"], terms["document"]["pages"]) == ("terms", 2)
    assert model.calls[0].input == "Apologise for a delay of 3 days."


@pytest.mark.parametrize(
    ("server", "error", "message"),
    [
        (Client("http://127.0.0.1/mcp"), McpServerError, "not connected"),
        ("no-such-program --stdio", McpServerError, "no-such-program: .*No such file"),
        ("python 'server.py", McpServerError, "No closing quotation"),
        ("", TypeError, "not an MCP server"),
        ([], TypeError, "not an MCP server"),
    ],
)
async def test_what_is_not_a_server_is_refused(server, error, message):
    with pytest.raises(error, match=message):
        await told(server)


async def test_structured_content_goes_with_the_text_unless_it_repeats_it():
    server = MCPServer("counts")

    @server.tool()
    def summary() -> types.CallToolResult:
        said = types.TextContent(type="text", text="Found one.")
        return types.CallToolResult(content=[said], structured_content={"ids": [7]})

    @server.tool()
    def names() -> list[str]:
        return ["a", "1"]

    @server.tool()
    def sizes() -> dict[str, int]:
        return {"a": 1}

    request = await told(server, [calls_tool(name) for name in ("summary", "names", "sizes")])
    contents = [said["content"] for said in request.messages[-3:]]
    assert contents == ['Found one.\n{"ids":[7]}', "a\n1", '{"a":1}']


async def test_a_servers_instructions_come_with_its_tools():
    server = MCPServer("shop", instructions="Ids start with A.")
    server.tool(name="ping")(lambda: "pong")
    system = (await told(server, namespace="shop")).messages[0]
    assert system["role"] == "system"
    assert system["content"].endswith("shop_* tools says:\nIds start with A.")
    for options in ({"tools": []}, {"instructions": False}):
        assert (await told(server, **options)).messages[0]["role"] == "user"


async def test_the_model_can_list_and_read_resources(shop):
    @shop.resource("orders://{id}")
    def order(id: str) -> str:
        return f"Order {id}"

    reads = [calls_tool("shop_read_resource", uri=uri) for uri in ("orders://7", "docs://logo")]
    calls = [calls_tool("shop_list_resources"), *reads]
    request = await told(shop, calls, namespace="shop", tools=[], resources=True)
    listing, text, [image] = (said["content"] for said in request.messages[-3:])
    assert '"uri":"docs://returns"' in listing and '"uri_template":"orders://{id}"' in listing
    assert (text, image["type"]) == ("Order 7", "image")


async def test_a_replay_serves_a_servers_tool_over_a_new_connection():
    server, call = paged_server(["find"], []), calls_tool("find", order="A-17")
    await told(server, call)
    async with run_with(snapshot=restore_snapshot(last_run())) as run:
        await clerk.fork(model=MockModel("Done").sequence(call))(server)
    assert [e.data.get("reused") for e in run.events if e.type == "tool:call:end"] == [True]


async def test_the_items_of_a_result_can_be_told_apart():
    server = MCPServer("notes")

    @server.tool()
    def lines() -> list[str]:
        return ["a\nb", "c"]

    @server.tool()
    def files():
        texts = (types.TextResourceContents(uri=f"docs://{name}", text="Hi") for name in "ab")
        return [types.EmbeddedResource(type="resource", resource=text) for text in texts]

    request = await told(server, [calls_tool("lines"), calls_tool("files")])
    listed, embedded = (said["content"] for said in request.messages[-2:])
    assert listed.endswith('["a\\nb","c"]}')
    assert embedded == "[docs://a]\nHi\n[docs://b]\nHi"


async def test_a_resource_of_bytes_is_read_by_what_it_holds():
    server, png = MCPServer("files"), io.BytesIO()
    Image.new("RGB", (2, 2)).save(png, "PNG")
    server.resource("docs://a", name="a", mime_type="text/plain")(lambda: b"")
    server.resource("docs://b", name="b", mime_type="text/csv; charset=latin-1")(lambda: b"caf\xe9")
    server.resource("docs://c", name="c", mime_type="application/octet-stream")(
        lambda: png.getvalue()
    )
    reads = [calls_tool("read_resource", uri=f"docs://{name}") for name in "abc"]
    request = await told(server, reads, resources=True)
    empty, text, [image] = (said["content"] for said in request.messages[-3:])
    assert (empty, text, image["type"]) == ("", "café", "image")
