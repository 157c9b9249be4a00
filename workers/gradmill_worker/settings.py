"""A worker's settings. Importing this needs no torch, so mistakes are reported at once."""

from pydantic import Field, PositiveInt, SecretStr, field_validator

from gradmill_protocol.wire.webhooks import Signer
from gradmill_queue.settings import GIB, EnvironmentSettings
from gradmill_worker.address_policy import AddressPolicy


class WorkerSettings(EnvironmentSettings):
    device: str = "auto"
    fuse: bool = True
    """Whether compatible waiting jobs are computed as one batch."""
    max_worker_jobs: PositiveInt = 1024
    """Jobs of one lane in hand at once. Most of them are waiting for a callback."""
    max_worker_bytes: PositiveInt = 2 * GIB
    """The memory that jobs may take between them, not counting small, short ones."""
    drain_s: float = Field(25.0, ge=0, le=86_400)
    """How long jobs may take to finish after SIGTERM, before they go to another worker."""

    callback_allow: str = ""
    callback_secret: SecretStr | None = None
    callback_retries: int = Field(4, ge=0, le=20)

    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = Field(None, ge=1, le=65_535)

    @property
    def address_policy(self) -> AddressPolicy:
        return AddressPolicy.parse(self.callback_allow.split(","))

    @field_validator("callback_allow")
    @classmethod
    def _parses(cls, entries: str) -> str:
        AddressPolicy.parse(entries.split(","))
        return entries

    @field_validator("callback_secret")
    @classmethod
    def _signs(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None:
            secret = SecretStr(secret.get_secret_value().strip())
            Signer(secret.get_secret_value())
        return secret
