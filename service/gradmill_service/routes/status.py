"""The routes that describe the server itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from gradmill_protocol.catalog.estimators import describe_catalog
from gradmill_protocol.wire.errors import NotFound
from gradmill_protocol.wire.replies import CallbackSecretReply, EstimatorsReply
from gradmill_queue import refusals
from gradmill_queue.jobs import QueueStats
from gradmill_service.backend import Backend, Routes
from gradmill_service.exchange import Exchange

routes = Routes()


class HealthReply(BaseModel):
    status: Literal["live", "ready"]


@routes.add("GET /v1/estimators", EstimatorsReply)
async def estimators(api: Backend, exchange: Exchange) -> None:
    """List the estimators. What each one serves and needs, its options and its paper."""
    await exchange.reply(describe_catalog())


@routes.add("GET /v1/callback-secret", CallbackSecretReply, errors=(404,))
async def callback_secret(api: Backend, exchange: Exchange) -> None:
    """Get the secret that signs this key's callbacks. A reward server checks calls with it. On a
    server with several keys, each has its own."""
    if not (signer := api.limits.signer_for(exchange.owner if api.limits.shared else "")):
        raise NotFound(
            "This server has no callback secret. Set GRADMILL_CALLBACK_SECRET for the API and "
            "every worker."
        )
    exchange.reply_headers.append((b"cache-control", b"no-store"))
    await exchange.reply({"secret": signer.newest_secret})


@routes.add("GET /health/live", HealthReply)
async def live(api: Backend, exchange: Exchange) -> None:
    """Check that the process answers. Says nothing about the queue or the workers."""
    await exchange.reply({"status": "live"})


@routes.add("GET /health/ready", HealthReply, errors=(503,))
async def ready(api: Backend, exchange: Exchange) -> None:
    """Check that a request would be served. 200 when the queue answers and a worker is alive, and
    503 otherwise."""
    if (stats := await api.queue.probe()) is None:
        raise refusals.no_queue()
    if not stats.workers:
        raise refusals.no_worker()
    await exchange.reply({"status": "ready"})


@routes.add("GET /metrics")
async def metrics(api: Backend, exchange: Exchange) -> None:
    """Read the metrics. Those of this process and of the queue, in Prometheus's text format."""
    of_queue = generate_latest(_QueueFigures(await api.queue.probe()))
    await exchange.write(generate_latest(REGISTRY) + of_queue, CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class _QueueFigures(Collector):
    stats: QueueStats | None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = self.stats
        yield GaugeMetricFamily("gradmill_queue_up", "1 if the queue answers.", stats is not None)
        if stats is None:
            return
        yield GaugeMetricFamily("gradmill_queue_workers", "Live workers.", stats.workers)
        yield GaugeMetricFamily("gradmill_queue_depth", "Jobs not yet taken.", stats.queued)
        yield GaugeMetricFamily("gradmill_queue_running", "Jobs in workers' hands.", stats.running)
        yield GaugeMetricFamily(
            "gradmill_queue_oldest_seconds", "The longest current wait.", stats.oldest_queued_s
        )
        for unit in ("entries", "bytes"):
            family = GaugeMetricFamily(
                f"gradmill_store_{unit}", f"The {unit} in each bounded store.", labels=["store"]
            )
            for store, usage in stats.usage.items():
                family.add_metric([store], getattr(usage, unit))
            yield family
