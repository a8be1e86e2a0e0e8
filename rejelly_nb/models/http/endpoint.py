"""Where a model's requests go, and with which key."""

import os
from base64 import b64encode
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from rejelly_nb.core.values.secrets import register_secret
from rejelly_nb.errors import ApiKeyError, ModelConfigError
from rejelly_nb.models.presets import CUSTOM, PRESETS, Dialect, Preset

_NO_PRESET = Preset()
_PRIVATE_SUFFIXES = (".local", ".localhost", ".internal", ".lan", ".home.arpa")


@dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """A server. `url` is safe to show: it has no password and no query.

    `origin` is this server's key in a message's `extra`, so that its data is sent back only to it.
    `key_variable` is None if no API key from the environment may be sent to this URL.
    """

    provider: str
    preset: Preset
    dialect: Dialect
    url: str
    origin: str
    key_variable: str | None
    needs_key: bool
    own_server: bool
    query: str = field(repr=False)
    login: str = field(repr=False)
    adapter: str = "OpenAIModel"  # the class that errors name in their advice

    def url_of(self, path: str) -> str:
        return self.url + path + self.query

    def key_source(self) -> str | None:
        """The variable that the key is read from."""
        other = self.key_variable and self.preset.other_key_variable
        if other and os.environ.get(other) and not os.environ.get(str(self.key_variable)):
            return other
        return self.key_variable

    def key(self, given: str | None) -> str:
        """The API key to send, or "" for none."""
        if given is None:
            given = os.environ.get(source, "") if (source := self.key_source()) else ""
        key = given.strip()
        if self.needs_key and not key:
            raise ApiKeyError(
                f"There is no key for {self.provider}. Set {self.key_variable}, or pass "
                f"{self.adapter}(..., api_key=…). The model `local` needs no key."
            )
        if not (key.isascii() and key.isprintable()):
            raise ApiKeyError(
                f"The key for {self.provider} holds a line break or a character that no key has. "
                "Copy it again."
            )
        register_secret(key)
        return key

    def headers(self, key: str) -> dict[str, str]:
        headers = {}
        if key or self.login:
            headers["authorization"] = f"Bearer {key}" if key else f"Basic {self.login}"
        for name, variable in self.preset.header_variables if self.key_variable else ():
            if value := os.environ.get(variable, "").strip():
                headers[name] = value
        return headers


def find_endpoint(provider: str, base_url: str | None) -> Endpoint:
    """Find a provider's server. The environment is read each time, so changes apply at once."""
    preset = PRESETS.get(provider, _NO_PRESET)
    if base_url is not None:
        return _endpoint(provider, base_url, from_user=True)
    url = (preset.url_variable and os.environ.get(preset.url_variable)) or preset.url
    if not url:
        raise ModelConfigError(
            f"{provider} needs the URL of your resource. Set {preset.url_variable}, "
            "or pass OpenAIModel(..., base_url=…)."
        )
    return _endpoint(provider, url, from_user=False)


@lru_cache(maxsize=256)
def _endpoint(provider: str, url: str, from_user: bool) -> Endpoint:
    preset = PRESETS.get(provider, _NO_PRESET)
    parts = _parse(url.strip(), preset)
    register_secret(parts.password or "")
    host, (login, _, address) = parts.hostname or "", parts.netloc.rpartition("@")
    # OPENAI_BASE_URL may point to any compatible server, so then assume nothing about its dialect.
    other_server = provider == "openai" and not f".{host}".endswith(".api.openai.com")
    return Endpoint(
        provider,
        preset,
        dialect=Dialect() if other_server else preset.dialect,
        url=f"{parts.scheme}://{address}{parts.path}",
        origin=address if other_server or provider == CUSTOM else provider,
        key_variable=None if from_user else preset.key_variable,
        needs_key=not (from_user or other_server or preset.self_hosted),
        own_server=preset.self_hosted and _is_private(host),
        query=parts.query and f"?{parts.query}",
        login=b64encode(unquote_to_bytes(login)).decode(),
    )


def _parse(url: str, preset: Preset) -> SplitResult:
    try:
        if "://" not in url and preset.self_hosted:  # as OLLAMA_HOST is usually written
            given, usual = urlsplit(f"//{url}"), urlsplit(str(preset.url))
            host = given.netloc.removesuffix(f":{given.port}") or usual.hostname
            url = f"http://{host}:{given.port or usual.port}{given.path}"
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ModelConfigError(
            f"{url.rpartition('@')[2]!r:.80} is not a server's URL. "
            "Write it as 'http://localhost:8000/v1'."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
    return parts._replace(path=path or preset.path)


def _is_private(host: str) -> bool:
    try:
        return not ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)
