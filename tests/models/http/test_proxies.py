import asyncio
import os

import pytest

from rejelly_nb.errors import ModelConfigError, ModelError
from rejelly_nb.models import OpenAIModel
from rejelly_nb.models.http.proxies import proxy_for
from tests.models.helpers import ask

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
        ("/x,://,*host", "a.host", "localhost b.test"),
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


async def test_a_socks_proxy_is_refused_before_anything_is_sent(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(ModelConfigError, match="socks5 proxy"):
        await ask(server.model())
    assert not server.requests


@pytest.mark.parametrize("answer", [b"HTTP/1.1 407 No\r\n\r\n", b"This is not HTTP.\r\n\r\n"])
async def test_a_proxy_gets_its_password_and_no_error_shows_it(monkeypatch, answer):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        port = proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter@127.0.0.1:{port}")
        with pytest.raises(ModelError) as caught:
            await ask(OpenAIModel("m", base_url="https://127.0.0.1:1/v1", retries=0))
    assert heads[0].startswith(b"CONNECT 127.0.0.1:1") and b"bWU6aHVudGVy" in heads[0]
    assert "hunter" not in str(caught.value)
