"""What counts as a secret: by its name, by its looks, or by its place in a URL."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

_CREDENTIAL = re.compile(
    r"(api|access|private|secret)[-_]?key$|passw(or)?d|passphrase|secret$|credentials?$"
    r"|authorization$|(access|auth|api|bearer|refresh|session)[-_]?token$",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"(^|[-_])token$", re.IGNORECASE)
_CURSOR = re.compile(
    r"(page|paging|pagination|next|continuation|cursor|sync|resume)[-_]token$", re.IGNORECASE
)
_VARIABLE = re.compile(r"(^|_)(SECRETS?|TOKEN|API_?KEY)(_|$)|_(PASS|PWD|PW)$")
_ABOUT_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URL|URI|ENDPOINT|NAME|ID|ARN|TYPE|HEADER|MODEL)$")
_WALLET_ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")
_EMBEDDED = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|(?:password|pwd|accountkey|api_?key|token)=([^\s;&]+)", re.IGNORECASE
)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a secret. `is_secret` decides."""
    return bool(_CREDENTIAL.search(name) or _TOKEN.search(name))


def is_secret(name: str, value: object) -> bool:
    """A `token` may also be a word, a currency or a place in a list, so its value decides."""
    if value is None or isinstance(value, bool) or not is_secret_name(name):
        return False
    if _CREDENTIAL.search(name):
        return True
    if isinstance(value, list | tuple):
        return any(isinstance(item, str) and is_secret(name, item) for item in value[:1000])
    if not isinstance(value, str) or _CURSOR.search(name) or _WALLET_ADDRESS.fullmatch(value):
        return False
    # Under a name such as `github_token`, a weak one counts too.
    weak = len(name) > len("token") and re.fullmatch(r"[\w.~+/=:-]+", value, re.ASCII)
    return _looks_random(value) or bool(weak and is_distinctive(value))


def is_distinctive(value: object) -> bool:
    """Whether the value is unusual enough to mask everywhere. A dummy key may be a common word."""
    if not isinstance(value, str) or len(value) > 4096:
        return False
    return len(value) >= 20 or (len(value) >= 8 and not value.isalpha() and not value.isdigit())


def _looks_random(text: str) -> bool:
    """Whether it is long, and mixes letters with digits, or the cases, as no word does."""
    return len(text) >= 16 and any(
        not (run.isalpha() or run.isdigit()) or len(re.findall("[a-z][A-Z]", run)) >= 4
        for run in re.findall("[A-Za-z0-9]{8,}", text[:4096])
    )


def embedded_secrets(text: str) -> Iterator[str]:
    """The passwords in a URL or a connection string, as written and decoded."""
    for found in _EMBEDDED.finditer(text[:4096]):
        yield (password := found[1] or found[2])
        yield unquote(password)


def secrets_in_variable(name: str, value: str) -> Iterator[str]:
    """The secrets that an environment variable holds."""
    yield from embedded_secrets(value)
    name, value = name.upper(), value.strip()
    if _ABOUT_A_SECRET.search(name):
        return
    named = _CREDENTIAL.search(name) or _VARIABLE.search(name)
    likely = named or (name.endswith(("_KEY", "_PAT", "_AUTH")) and _looks_random(value))
    # GOOGLE_APPLICATION_CREDENTIALS, for one, only names a file.
    if likely and value and not (os.path.isabs(value) and os.path.exists(value)):
        yield value
