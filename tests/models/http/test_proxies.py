import asyncio
import os

import pytest

from rejelly_nb import run_with
from rejelly_nb.errors import ServerUnreachableError
from rejelly_nb.models import OpenAIModel, Price
from rejelly_nb.models.http.proxies import proxy_for
from tests.models.helpers import answer, ask, chat, rows
from tests.support.openai_server import Raw

PROXY = "http://127.0.0.1:3128"


@pytest.fixture(autouse=True)
def no_proxy_from_the_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("corp.test", "corp.test api.corp.test", "mycorp.test"),
        (".corp.test", "api.corp.test", "corp.test"),
        ("*.corp.test", "api.corp.test", "corp.test"),
        (" A.test , b.test:8080,,c.test:x", "a.test b.test:8080", "b.test c.test"),
        ("10.0.0.0/8,::1", "10.1.2.3:8000 [::1]", "11.0.0.1 ten.test"),
        ("https://a.test,http://b.test", "a.test", "b.test api.a.test"),
        ("a.test,*", "b.test", ""),
        ("/x,://,*host", "a.host", "myhost b.test"),
    ],
)
def test_no_proxy_names_hosts_domains_ports_and_networks(monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    expected = dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), PROXY)
    assert {host: proxy_for(f"https://{host}/v1") for host in expected} == expected


def test_a_schemes_own_proxy_comes_before_the_one_for_all(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    assert proxy_for("https://a.test") == PROXY
    assert proxy_for("http://a.test") == "http://127.0.0.1:1"


async def test_a_server_on_this_machine_is_reached_directly(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    assert await answer(server.model()) == "OK"
    for host in ("localhost", "ollama.localhost", "127.0.0.2", "[::1]", "0.0.0.0"):
        assert proxy_for(f"http://{host}:11434/v1") is None


async def failure_behind_the_proxy():
    """The message of a call that must cost nothing. Only the proxy ever hears of its host."""
    model = OpenAIModel("m", base_url="https://models.test/v1", price=Price(1, 1), retries=0)
    with pytest.raises(ServerUnreachableError, match="HTTPS_PROXY") as caught:
        async with run_with(model=model, budget=1) as run:
            await chat()
    assert (run.usage.cost_usd, run.usage.unconfirmed_usd) == (0, 0)
    assert "hunter" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("proxy", ["socks5://me:hunter@127.0.0.1:1", "http://127.0.0.1:port"])
async def test_what_is_no_http_proxy_is_refused_before_anything_is_sent(monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    assert "is not the URL of an HTTP proxy" in await failure_behind_the_proxy()


@pytest.mark.parametrize("said", [b"HTTP/1.1 407 No\r\n\r\n", b"This is not HTTP.\r\n\r\n", b""])
async def test_a_proxy_that_opens_no_tunnel_is_blamed_and_its_password_hidden(monkeypatch, said):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(said)
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        port = proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter@127.0.0.1:{port}")
        await failure_behind_the_proxy()
    assert heads[0].startswith(b"CONNECT models.test:443") and b"bWU6aHVudGVy" in heads[0]


async def test_a_request_that_a_proxy_took_and_dropped_may_be_billed(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))
    server.script(Raw(then="drop"))
    run = await ask(OpenAIModel("m", base_url="http://models.test/v1"))
    assert [row["estimated"] for row in rows(run)] == [True, False]
