"""`gradmill worker`."""

import sys

from gradmill_cli.environment import load, prepare_process
from gradmill_protocol.wire.errors import Failure
from gradmill_queue import QueueSettings
from gradmill_worker.settings import WorkerSettings


def worker(device_name: str | None) -> None:
    if sys.platform == "win32":
        raise Failure("A pool's worker needs Linux or macOS. On Windows, use WSL or Docker.")
    prepare_process()
    queue_settings = load(QueueSettings)
    if not queue_settings.redis_url:
        raise Failure(
            "A worker takes its jobs from Redis: set GRADMILL_REDIS_URL, here and for the API. "
            "Without Redis, `gradmill serve` runs a worker of its own."
        )
    settings = load_worker(device_name)
    import uvloop

    from gradmill_worker.running import pool_worker

    try:
        uvloop.run(pool_worker(queue_settings, settings))
    except OSError as error:
        if not settings.metrics_port:
            raise
        raise Failure(
            f"Cannot serve metrics on {settings.metrics_host}, port {settings.metrics_port}: "
            f"{error.strerror}. Change GRADMILL_METRICS_HOST or GRADMILL_METRICS_PORT."
        ) from None


def load_worker(device: str | None = None) -> WorkerSettings:
    """Check the settings, and only then load torch to check the device."""
    settings = load(WorkerSettings, **({"device": device} if device else {}))
    from gradmill_engine import select_device

    try:
        select_device(settings.device)
    except ValueError as error:
        raise Failure(error) from None
    return settings
