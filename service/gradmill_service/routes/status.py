"""The routes that describe the server itself."""

from typing import Literal

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from gradmill_protocol.catalog.estimators import describe_catalog
from gradmill_protocol.wire.errors import NotFound
from gradmill_protocol.wire.replies import CallbackSecretReply, EstimatorsReply
from gradmill_queue import refusals
from gradmill_service.backend import Backend
from gradmill_service.exchange import Exchange
from gradmill_service.metrics import exposition
from gradmill_service.operations import Routes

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
    await exchange.write(exposition(await api.queue.probe()), CONTENT_TYPE_PLAIN_0_0_4)
