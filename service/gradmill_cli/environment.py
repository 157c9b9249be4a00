"""Settings, logs and limits of a process, made ready before anything slow starts."""

import gc
import sys
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from gradmill_cli.logs import LogSettings, configure_logging
from gradmill_protocol.wire.errors import Failure
from gradmill_queue.settings import EnvironmentSettings

Settings = TypeVar("Settings", bound=EnvironmentSettings)

_OPEN_FILES = 65_536
# Python collects garbage after 700 new objects, which a few waiting requests already hold.
_OBJECTS_PER_COLLECTION = 20_000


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


def prepare_process() -> None:
    """What an API process and a worker both need."""
    configure_logging(load(LogSettings))
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Each waiting request and each callback holds a socket, and the usual limit is 1,024.
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < most:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
