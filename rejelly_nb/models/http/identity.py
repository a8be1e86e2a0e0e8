"""Which of a model's headers and query parameters may shape its replies."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl

from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.recognise import is_secret_name, secrets_in_variable

_ALSO_SECRET = re.compile(r"cookie|^(key|code|sig)$|signature$|jwt")
_LABELS_A_REQUEST = re.compile(
    r"(request|correlation|trace|session)-?id$|^trace(parent|state)$|idempotency|^user-agent$"
)


def is_credential(name: str, value: str) -> bool:
    if is_secret_name(name) or _ALSO_SECRET.search(name):
        return True
    return any(secrets_in_variable(name.replace("-", "_"), value))


def routing_digest(headers: Mapping[str, str], query: str) -> str:
    """A gateway may choose a model or a prompt by any of them. A new key changes nothing."""
    shaping = sorted(
        (name, value)
        for name, value in [*headers.items(), *parse_qsl(query.lstrip("?"))]
        if not (is_credential(name.lower(), value) or _LABELS_A_REQUEST.search(name))
    )
    return digest(dumps(shaping))[:16] if shaping else ""
