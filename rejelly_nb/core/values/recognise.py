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
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[-. ]")
_SHORT_PASSWORD = re.compile(
    r"(^|_)(pwd|pw|passcode)$|pwd$"
    r"|(^|db|database|sql|pg|redis|user|admin|root|login|smtp|mail|ftp|ssh|proxy)_?pass$"
)
_FOLDER = re.compile(r"(~?/|[A-Z]:\\)[\w ./\\-]*")  # `pwd` may be the working directory
_HINT = re.compile(r"(^|_)(auth|bearer|jwt|pat|cookies?|creds|secrets|api_?keys|key)$|token$")
_ISSUED = re.compile(r"sk-|[sr]k_(live|test)_|hf_|gh[pousr]_|github_pat_|gsk_|xai-|xox.-|AIza|eyJ")
_VARIABLE = re.compile(
    r"(^|_)(SECRETS?|TOKEN|API_?KEY)"
    r"(_(\d+|KEY|BASE|VALUE|PHRASE|SALT|PROD|PRODUCTION|STAGING|DEV|TEST|OLD|NEW))*$|_(PASS|PWD|PW)$"
)
_MENTIONS_A_SECRET = re.compile(r"(^|_)(SECRETS?|TOKEN|API_?KEY)_")
_ABOUT_A_SECRET = re.compile(
    r"_(FILE|PATH|DIR|URL|URI|ENDPOINT|NAME|ID|ARN|TYPE|HEADER|MODEL|ENCODING|REGION|HOST|BACKEND"
    r"|ALGORITHM|SCHEME|POLICY|LENGTH|LIMIT|TTL|EXPIRY|ISSUER|AUDIENCE|SCOPES?|PREFIX|VERSION)$"
)
_SETTING = re.compile(r"[a-z\d]+([-_./:, ]+[a-z\d]+)+|[A-Za-z]+|[A-Z]+\d*|\d+[a-z]{0,3}")
_SPECIAL_TOKEN = re.compile(r"<\S+>|\[[A-Z]+\]")  # a tokenizer's, such as <|endoftext|>
_WALLET_ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")
_EMBEDDED = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|(?:password|pwd|accountkey|api_?key|token)=([^\s;&]+)", re.IGNORECASE
)

# Inside longer text, only these forms are sure enough to be secrets.
_LONG_RUN = b"x" * 16
_AS_RUNS = bytes(120 if chr(n).isalnum() and n < 128 else 32 for n in range(256))  # "x" or " "
_KEY_IN_TEXT = re.compile(
    r"(?:sk-|[sr]k_(?:live|test)_|hf_|gh[pousr]_|github_pat_|gsk_|xai-|xox.-|AIza)[\w-]{20,300}+"
    r"|eyJ[\w-]{10,400}+\.eyJ[\w-]{10,3000}+\.[\w-]{20,700}+",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----\s*+([\w\s+/=\\]{60,4000}+)-----END")
_ASSIGNED = re.compile(r"""[=:][ "'\\]{0,3}(?:Bearer |Basic )?([\w+/-]{16,300}+=*+)(?![.(\[])""")
_WORDS_OF_NAMES = ("key", "secret", "token", "pass", "_pw", "credential", "authorization")
_NAME_BEFORE = re.compile(r"""\b([\w-]++)[ "'\\]{0,3}\Z""")
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,100}+:([\w%.~!*+=-]{8,200}+)@")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a secret. `is_named_secret` decides.

    Replay keys leave out the values of just these names, so any new one belongs in `is_hint`.
    """
    return bool(_CREDENTIAL.search(name) or _TOKEN.search(name))


def is_secret(name: str, value: object) -> bool:
    return is_named_secret(name, value) or is_hinted_secret(name, value)


def is_named_secret(name: str, value: object) -> bool:
    """A `token` may also be a word, a currency or a place in a list, so its value decides."""
    if value is None or isinstance(value, bool) or not is_secret_name(name):
        return False
    if _CREDENTIAL.search(name):
        return True
    if isinstance(value, list | tuple):
        return any(isinstance(item, str) and is_named_secret(name, item) for item in value[:1000])
    if not isinstance(value, str) or _CURSOR.search(name) or _WALLET_ADDRESS.fullmatch(value):
        return False
    # Under a name such as `github_token`, a weak one counts too.
    weak = len(name) > len("token") and re.fullmatch(r"[\w.~+/=:-]+", value, re.ASCII)
    return _looks_random(value) or bool(weak and is_distinctive(value))


@lru_cache(maxsize=4096)
def _in_snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


@lru_cache(maxsize=4096)
def is_hint(name: str) -> bool:
    """Whether it is a looser name for a secret, such as `pwd`, `hfToken` or `auth`."""
    words = _in_snake_case(name)
    return bool(_SHORT_PASSWORD.search(words) or _HINT.search(words)) and not is_secret_name(name)


def is_hinted_secret(name: str, value: object) -> bool:
    """Each of these names has a harmless meaning too, so the value decides."""
    if not is_hint(name):
        return False
    if isinstance(value, list | tuple):
        return any(isinstance(item, str) and is_hinted_secret(name, item) for item in value[:1000])
    if not isinstance(value, str) or not value:
        return False
    words = _in_snake_case(name)
    if words == "pass":  # it may be a verdict
        return is_distinctive(value) and " " not in value
    if _SHORT_PASSWORD.search(words):
        return not (words == "pwd" and _FOLDER.fullmatch(value))
    if words.endswith("_token"):
        return is_named_secret(words, value)
    if words.endswith("key"):  # the key of a cache or of a row looks random too
        return bool(_ISSUED.match(value)) and _looks_random(value)
    return _looks_random(value) and (words.startswith("cookie") or value.count(" ") < 2)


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


def secrets_in_text(text: str) -> Iterator[str]:
    """The passwords of URLs, and the keys that say what they are, by their start or their name."""
    if "@" in text:
        passwords = _URL_PASSWORD.findall(text)
        yield from (each for each in passwords if re.search(r"\d", each))  # not YOUR_PASSWORD
    if _LONG_RUN not in text.encode("ascii", "replace").translate(_AS_RUNS):  # as in most text
        return
    yield from (body.strip() for body in _PRIVATE_KEY.findall(text))
    for found in _KEY_IN_TEXT.finditer(text):
        if not _text_before(found)[-1:].isalnum() and _is_key(found[0]):
            yield found[0]
    if any(map(text.lower().__contains__, _WORDS_OF_NAMES)):  # a table of hashes would be slow
        yield from _assigned_keys(text)


def _assigned_keys(text: str) -> Iterator[str]:
    for found in _ASSIGNED.finditer(text):
        name = _NAME_BEFORE.search(_text_before(found))
        if name and _names_a_key(name[1]) and _is_key(found[1]):
            yield found[1]


def _text_before(found: re.Match[str]) -> str:
    """The text may be JSON, where a line ends with a backslash and a letter."""
    return found.string[max(0, found.start() - 50) : found.start()].replace("\\n", "\n")


def _is_key(text: str) -> bool:
    """Unlike a name such as `hf_llama3instruct_model`, it has a long stretch that is no word."""
    return any(map(_looks_random, re.findall("[A-Za-z0-9]{16,}", text)))


@lru_cache(maxsize=4096)
def _names_a_key(name: str) -> bool:
    """A lower-case `token` in a text is often a cursor, or part of a link."""
    is_variable = name.isupper() and _VARIABLE.search(name) and not _CURSOR.search(name)
    return bool(is_variable or _CREDENTIAL.search(name)) and not _ABOUT_A_SECRET.search(
        name.upper()
    )


def secrets_in_variable(name: str, value: str) -> Iterator[str]:
    """The secrets that an environment variable holds."""
    yield from embedded_secrets(value)
    name, value = name.upper(), value.strip()
    # GOOGLE_APPLICATION_CREDENTIALS, for one, only names a file.
    if value and _is_secret_variable(name, value) and not _is_path(value):
        yield value


def _is_secret_variable(name: str, value: str) -> bool:
    if _ABOUT_A_SECRET.search(name):
        return False
    if _CREDENTIAL.search(name):
        return True
    if _VARIABLE.search(name):
        return not _SPECIAL_TOKEN.fullmatch(value)
    if _MENTIONS_A_SECRET.search(name):  # it may be TOKEN_GITHUB, or TOKEN_COUNTER
        return _looks_random(value) or not _SETTING.fullmatch(value)
    return name.endswith(("_KEY", "_PAT", "_AUTH")) and _looks_random(value)


def _is_path(value: str) -> bool:
    return os.path.isabs(value) and os.path.exists(value)
