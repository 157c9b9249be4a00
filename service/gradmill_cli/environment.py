"""Settings from the environment, checked before anything slow starts."""

from typing import Any, TypeVar

from pydantic import ValidationError

from gradmill_cli.failures import Failure
from gradmill_cli.logs import LogSettings, configure_logging
from gradmill_queue.settings import EnvironmentSettings

Settings = TypeVar("Settings", bound=EnvironmentSettings)


def load(kind: type[Settings], **given: Any) -> Settings:
    """A message names each faulty variable, and never its value."""
    try:
        return kind(**given)
    except ValidationError as error:
        faults = [
            f"GRADMILL_{str(fault['loc'][0]).upper()}: "
            f"{fault['msg'].removeprefix('Value error, ').rstrip('.')}."
            for fault in error.errors()
        ]
        raise Failure(" ".join(faults)) from None


def start_logging() -> None:
    configure_logging(load(LogSettings))
