"""Settings, logs and limits of a process, made ready before anything slow starts.

The API and the workers log alike: a line per event, on standard error.
"""

import gc
import logging
import sys
from contextlib import suppress
from typing import Any, Literal, TextIO, TypeVar, cast

import orjson
import structlog
from pydantic import ValidationError, field_validator
from structlog.typing import Processor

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


class LogSettings(EnvironmentSettings):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON elsewhere."""

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _ignore_case(cls, value: str) -> str:
        return value.lower()


def configure_logging(settings: LogSettings) -> None:
    """Send structlog's events, and the warnings of other libraries, through one renderer."""
    as_text = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # Plain tracebacks: the rich ones print local variables, and so secrets.
        structlog.processors.format_exc_info,
    ]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            exception_formatter=structlog.dev.plain_traceback, repr_native_str=True
        )
        if as_text
        else structlog.processors.JSONRenderer(_to_json)
    )
    structlog.configure(
        processors=[*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Stderr())),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=processors)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


class _Stderr:
    """The log may lie on the very disk that is full, and that must not stop the work."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            sys.stderr.write(line)
            sys.stderr.flush()

    def flush(self) -> None:
        pass


def _to_json(event: Any, **options: Any) -> str:
    return orjson.dumps(event, **options).decode()
