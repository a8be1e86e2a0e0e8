"""Which proxy a request goes through, by the usual environment variables."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies


def proxy_for(url: str) -> str | None:
    proxies, target = getproxies(), urlsplit(url)
    proxy = proxies.get(target.scheme) or proxies.get("all")
    exceptions = (entry.strip().lower() for entry in proxies.get("no", "").split(","))
    if not proxy or _is_this_machine(target.hostname or ""):
        return None
    if any(_covers(entry, target) for entry in exceptions if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    """A proxy would take these to mean its own machine. OLLAMA_HOST is often 0.0.0.0."""
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".rstrip(".").endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _covers(entry: str, target: SplitResult) -> bool:
    """Whether a NO_PROXY entry matches this server. urllib's check doesn't support CIDR ranges."""
    host = target.hostname or ""
    with suppress(ValueError):
        network = ip_network(entry, strict=False)
        return ip_address(host) in network
    try:
        named = urlsplit(entry if "://" in entry else f"//{entry}")
        if named.scheme not in ("", "all", target.scheme) or named.port not in (None, target.port):
            return False
    except ValueError:  # as curl does, skip an entry that can't be read
        return False
    name = (named.hostname or "").removeprefix("*")
    if not name:
        return entry == "*" or named.scheme in ("http", "https", "all")
    if name.startswith("."):
        return host.endswith(name)
    return host == name or (not named.scheme and host.endswith(f".{name}"))
