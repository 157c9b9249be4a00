import uuid

import pytest

from gradmill import Client
from tests.support.processes import Api


@pytest.fixture(scope="session")
def vouched(pool):
    """Two APIs in front of the shared pool, whose Redis they take to be durable."""
    settings = {"redis_url": pool.redis.url, "redis_durable": True}
    with Api(**settings) as first, Api(**settings) as second:
        yield first, second


@pytest.fixture(params=["embedded", "vouched"])
def api(request):
    started = request.getfixturevalue(request.param)
    return started[0] if request.param == "vouched" else started


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(scope="module")
def client(embedded):
    with Client(embedded.url, api_key="") as client:
        yield client
