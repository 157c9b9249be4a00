"""A fault of our own is a problem document too, and tells the caller nothing private."""

import httpx
import pytest

from gradmill_queue import QueueSettings
from gradmill_queue.memory import MemoryQueue
from gradmill_service.app import create_app
from gradmill_service.settings import ServiceSettings
from tests.service.wire import THREE_ARMS, problem


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [(KeyError("private"), 500, "internal_error"), (MemoryError(), 503, "out_of_memory")],
)
async def test_an_unexpected_exception_is_a_problem_document(fault, status, code):
    class FaultyQueue(MemoryQueue):
        async def run(self, job):
            raise fault

    app = create_app(FaultyQueue(QueueSettings()), ServiceSettings(api_keys=None))
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        response = await client.post("/v1/estimate", json=THREE_ARMS)
        assert "private" not in problem(response, status, code)
        assert (await client.get("/health/live")).is_success
