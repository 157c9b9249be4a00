"""Settings of the API. It also reads every field of `Limits` from the environment."""

import re

from pydantic import Field, PositiveInt, SecretStr, field_validator

from gradmill_protocol.wire.limits import Limits
from gradmill_queue.settings import GIB, EnvironmentSettings

_KEY = re.compile(r"[\x21-\x7e]+")


class ServiceSettings(EnvironmentSettings, Limits):
    api_keys: SecretStr | None = None
    max_buffered_bytes: PositiveInt = GIB
    """Large request and reply bodies that this process holds at once."""
    stall_timeout_s: float = Field(30.0, gt=0, le=3600)
    """How long a caller may pause while it sends a body or reads a reply."""
    idle_timeout_s: int = Field(75, ge=1, le=86_400)
    """Longer than the 60 s of common load balancers, so that they close a connection first."""
    drain_s: float = Field(25.0, ge=0, le=86_400)
    """How long requests in hand may take to finish after SIGTERM."""

    @field_validator("api_keys")
    @classmethod
    def _well_formed(cls, keys: SecretStr | None) -> SecretStr | None:
        listed = _split(keys)
        if keys is not None and not (listed and all(map(_KEY.fullmatch, listed))):
            raise ValueError("expected keys of ASCII characters without spaces, joined by commas")
        return keys

    @property
    def keys(self) -> list[str]:
        return _split(self.api_keys)


def _split(keys: SecretStr | None) -> list[str]:
    parts = keys.get_secret_value().split(",") if keys else []
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))
