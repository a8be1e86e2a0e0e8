"""First use in a fresh process, against a hub on loopback that serves the real model's files."""

import json
import os
import shutil
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from huggingface_hub import hf_hub_download

from rejelly_nb.models import LocalModel

COMMIT = "a" * 40
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")

# It leaves in mid-reply, which is when a clean exit is hardest.
SCRIPT = """
import asyncio, sys
from rejelly_nb.models import LocalModel, StreamOptions, Text

async def main():
    messages = [{"role": "user", "content": "Tell a story"}]
    async for event in LocalModel(sys.argv[1]).stream(messages, StreamOptions()):
        if isinstance(event, Text):
            return print(event.delta)

asyncio.run(main())
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        files, path = self.server.files, self.path.partition("?")[0]
        if "/acme/tiny" not in path:
            self.begin(404, 0, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_file(files[path.rpartition("/")[2]])
        elif "/tree/" in path:
            self.send_json(
                [
                    {"type": "file", "path": name, "oid": name, "size": file.stat().st_size}
                    for name, file in files.items()
                ]
            )
        else:
            self.send_json({"id": "acme/tiny", "sha": COMMIT})

    do_HEAD = do_GET

    def begin(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, value):
        body = json.dumps(value).encode()
        self.begin(200, len(body), {})
        self.wfile.write(body)

    def send_file(self, file):
        self.begin(
            200,
            file.stat().st_size,
            {"ETag": sha1(file.name.encode()).hexdigest(), "X-Repo-Commit": COMMIT},
        )
        if self.command == "GET":
            with file.open("rb") as source:
                shutil.copyfileobj(source, self.wfile)

    def log_message(self, *args):
        pass


def real_file(name):
    try:
        return Path(hf_hub_download(LocalModel().id, name, local_files_only=True))
    except FileNotFoundError:
        return Path(hf_hub_download(LocalModel().id, name))


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.files = 0, {name: real_file(name) for name in FILES}
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def first_word(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def run(repo):
        command = [sys.executable, "-c", SCRIPT, repo]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    yield run
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)  # pytest keeps old folders, and this is big


def test_the_first_use_shows_one_bar_and_the_next_is_silent_and_offline(hub, first_word):
    first = first_word("acme/tiny")
    assert (first.returncode, first.stdout) == (0, "Once\n")
    lines = [line for line in first.stderr.splitlines() if line]
    assert all(line.startswith("Downloading acme/tiny") for line in lines)
    assert "100%" in lines[-1] and "269M" in lines[-1]

    hub.requests = 0
    second = first_word("acme/tiny")
    assert (second.returncode, second.stdout, second.stderr, hub.requests) == (0, "Once\n", "", 0)


def test_a_wrong_repository_is_named(first_word):
    error = first_word("acme/typo").stderr
    assert "ModelConfigError: 'acme/typo' is not a folder, and could not be downloaded" in error


def test_a_repository_without_weights_is_refused(hub, first_word):
    del hub.files["model.safetensors"]
    assert "acme/tiny has no safetensors weights" in first_word("acme/tiny").stderr
