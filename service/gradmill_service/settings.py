"""Settings of the API. It also reads every field of `Limits` from the environment."""

import re
from functools import cached_property

from pydantic import Field, PositiveInt, SecretStr, ValidationInfo, field_validator

from gradmill_protocol.wire.limits import Limits
from gradmill_queue.settings import GIB, ProcessSettings

_KEY = re.compile(r"[\x21-\x7e]+")


class ServiceSettings(ProcessSettings, Limits):
    api_keys: SecretStr | None = None
    metrics_key: SecretStr | None = None
    """Opens /metrics and nothing else."""
    max_buffered_bytes: PositiveInt = GIB
    """Large request and reply bodies that this process holds at once."""
    stall_timeout_s: float = Field(30.0, gt=0, le=3600)
    """How long a caller may pause while it sends a body or reads a reply."""
    idle_timeout_s: int = Field(75, ge=1, le=86_400)
    """Longer than the 60 s of common load balancers, so that they close a connection first."""

    @field_validator("api_keys")
    @classmethod
    def _well_formed(cls, keys: SecretStr | None) -> SecretStr | None:
        listed = _split(keys)
        if keys is not None and not (listed and all(map(_KEY.fullmatch, listed))):
            raise ValueError("expected keys of ASCII characters without spaces, joined by commas")
        return keys

    @field_validator("metrics_key")
    @classmethod
    def _is_a_key_of_its_own(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        text = None if key is None else key.get_secret_value().strip()
        if text is not None and not _KEY.fullmatch(text):
            raise ValueError("expected one key of ASCII characters without spaces")
        if text in _split(info.data.get("api_keys")):
            raise ValueError("it must differ from every key in GRADMILL_API_KEYS")
        return key

    @property
    def keys(self) -> list[str]:
        return _split(self.api_keys)

    @cached_property
    def shared(self) -> bool:
        """Whether each key must leave room for others."""
        return len(self.keys) > 1


def _split(keys: SecretStr | None) -> list[str]:
    parts = keys.get_secret_value().split(",") if keys else []
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))
