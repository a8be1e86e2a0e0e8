import json
import os
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from shutil import copyfile, rmtree

import httpx2
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from rejelly_nb.core.runtime import request as requests
from tests.support.anthropic_server import claude  # noqa: F401
from tests.support.openai_server import server  # noqa: F401
from tests.support.programs import free_port, require_program

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MODELFILE = '''\
PARAMETER stop <|im_end|>
PARAMETER num_thread 1
TEMPLATE """{{- if or .System .Tools }}<|im_start|>system
{{ .System }}{{ if .Tools }}
Tools: {{ range .Tools }}{{ .Function.Name }} {{ end }}{{ end }}<|im_end|>
{{ end }}
{{- range .Messages }}{{ if ne .Role "system" }}<|im_start|>
{{- if eq .Role "tool" }}user{{ else }}{{ .Role }}{{ end }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls -}}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""'''


@pytest.fixture(params=["chat", "responses"])
def api(request):
    return request.param


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, noted and skipped."""
    noted, wait_after = [], requests._wait_after
    monkeypatch.setattr(requests, "_wait_after", lambda *args: noted.append(wait_after(*args)) or 0)
    return noted


@pytest.fixture(autouse=True)
def no_server_from_the_environment(monkeypatch):
    for name in ("OLLAMA_HOST", "VLLM_BASE_URL", "AZURE_OPENAI_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def listening(command, port, folder, env=None):
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not accepts(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait(30)


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    port = free_port()
    command = [require_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    with listening([*command, "--save", ""], port, tmp_path_factory.mktemp("redis")):
        yield f"redis://127.0.0.1:{port}"


def save_embedder(folder):
    """Ollama reads no subfolder, so the way of pooling goes into the model's own config."""
    folder.mkdir()
    for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"):
        copyfile(hf_hub_download(EMBEDDER, name), folder / name)
    config = json.loads((folder / "config.json").read_text()) | {"pooling_mode_mean_tokens": True}
    (folder / "config.json").write_text(json.dumps(config))
    modules = [{"path": ".", "type": "sentence_transformers.models.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Modelfile").write_text(f"FROM {folder}\nPARAMETER num_thread 1")
    return folder


@pytest.fixture(scope="session")
def ollama_home(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="session")
def ollama_url(ollama_home):
    """A real Ollama that serves SmolLM2 as `smol`."""
    ollama, port, home = require_program("ollama"), free_port(), ollama_home
    weights = home / "weights"
    weights.mkdir()
    patterns = {"allow_patterns": ["*.safetensors", "*.json"], "ignore_patterns": ["*/*"]}
    for entry in os.scandir(snapshot_download(REPO, **patterns)):
        if entry.name.endswith((".safetensors", ".json")):
            copyfile(entry, weights / entry.name)  # Ollama refuses links that leave the folder
    (home / "Modelfile").write_text(f"FROM {weights}\n{MODELFILE}")
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    env = {**os.environ, **env, "OLLAMA_MODELS": str(home / "models")}
    with listening([ollama, "serve"], port, home, env):
        subprocess.run([ollama, "create", "smol"], cwd=home, env=env, check=True)
        yield f"http://127.0.0.1:{port}/v1"
    rmtree(home)


@pytest.fixture(scope="session")
def narrow(ollama_url):
    """The name of the same model with a context window of 400 tokens."""
    body = {"model": "narrow", "from": "smol", "parameters": {"num_ctx": 400}}
    create = f"{ollama_url.removesuffix('/v1')}/api/create"
    httpx2.post(create, json=body, trust_env=False).raise_for_status()
    return "narrow"


@pytest.fixture(scope="session")
def mini(ollama_url, ollama_home):
    """The name under which that Ollama serves MiniLM."""
    env = {**os.environ, "OLLAMA_HOST": ollama_url.removesuffix("/v1"), "HOME": str(ollama_home)}
    env["OLLAMA_MODELS"] = str(ollama_home / "models")
    folder = save_embedder(ollama_home / "mini")
    subprocess.run([require_program("ollama"), "create", "mini"], cwd=folder, env=env, check=True)
    return "mini"


@pytest.fixture(scope="session")
def llama_url(request, tmp_path_factory):
    """A real llama-server, on the file of SmolLM2 that Ollama made."""
    program, port = require_program("llama-server"), free_port()
    folder = tmp_path_factory.mktemp("llama")
    request.getfixturevalue("ollama_url")
    blobs = request.getfixturevalue("ollama_home") / "models" / "blobs"
    made, weights = max(blobs.iterdir(), key=lambda blob: blob.stat().st_size), folder / "smol.gguf"
    # A build for any CPU converts 16-bit weights in software, and runs five times as fast on 8.
    quantize = Path(program).resolve().with_name("llama-quantize")
    subprocess.run([quantize, made, weights, "Q8_0"], check=True, capture_output=True)
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "4096"]
    command += ["--chat-template-file", Path(__file__).with_name("smol_with_tools.jinja")]
    with listening(command, port, folder, {**os.environ, "OMP_NUM_THREADS": "1"}):
        while not has_loaded(port):
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    rmtree(folder)


def has_loaded(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
