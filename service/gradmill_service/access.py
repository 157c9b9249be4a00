"""Who may call: the holder of a key, or on a server without keys, a program on this machine."""

import hashlib
import hmac
import ipaddress
import re
from functools import lru_cache

from pydantic import SecretStr

from gradmill_protocol.wire.errors import Forbidden, Unauthorized
from gradmill_service import page

OPEN_PATHS = {"/health/live", "/health/ready", "/openapi.json", "/docs", "/redoc", *page.FILES}
DOCS_ASSETS = "/docs/assets"

_AUTHORITY = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([0-9a-z.-]+))(?::[0-9]*)?")


class Access:
    def __init__(self, keys: list[str], metrics_key: SecretStr | None = None) -> None:
        # Digests are all one length, so a comparison does not even reveal a key's.
        self._digests = [_digest(key.encode()) for key in keys]
        self._metrics_digest = metrics_key and _digest(metrics_key.get_secret_value().encode())

    def owner_of(self, path: str, headers: dict[bytes, bytes]) -> str:
        """The name under which this caller's jobs are kept. Raises 401 or 403."""
        if not self._digests:
            # A web page can point its own name at 127.0.0.1, but cannot send our name as Host.
            if not _names_loopback(headers.get(b"host", b"")[:300]):
                raise Forbidden(
                    "A server without keys answers only to the Host names localhost, 127.0.0.1 "
                    "and [::1]. To use another, set GRADMILL_API_KEYS.",
                    code="host_not_allowed",
                )
            return ""
        if path in OPEN_PATHS or path.startswith(f"{DOCS_ASSETS}/"):
            return ""
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthorized("Send an API key, in the header `Authorization: Bearer KEY`.")
        digest = _digest(key)
        if self._metrics_digest and hmac.compare_digest(digest, self._metrics_digest):
            if path == "/metrics":
                return ""
            raise Unauthorized("This is GRADMILL_METRICS_KEY, which opens only /metrics.")
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise Unauthorized("This API key is not one of the server's GRADMILL_API_KEYS.")
        return _owner(digest)


def owner_of_key(key: str) -> str:
    """The name under which a key's records are kept. No key stands for a server without any."""
    return _owner(_digest(key.encode())) if key.strip() else ""


def _owner(digest: bytes) -> str:
    return digest.hex()[:32]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


@lru_cache
def _names_loopback(host: bytes) -> bool:
    if not (match := _AUTHORITY.fullmatch(host.lower())):
        return False
    name = (match[1] or match[2]).decode()
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.removesuffix(".") == "localhost"
