"""What was acknowledged is still there: after a crash, for another server, in a later release."""

import itertools
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import msgspec
import numpy as np
import pytest
from redis import Redis

from gradmill_protocol.studies.study import Added, Entry, Head, Study
from gradmill_protocol.wire.errors import Conflict, UnknownFormat
from gradmill_protocol.work import stored
from testbed.processes import Api, RedisServer, wait_until
from tests.service.test_studies import add, create
from tests.service.wire import reply
from tests.support.studies import study_of

FIXTURE = Path(__file__).parents[1] / "fixtures/study.v1.bin"


def add_until_killed(api, path, kill):
    """The rewards that were acknowledged, of callers that were still adding at the kill."""
    acknowledged, numbers = [], itertools.count()

    def keep_adding():
        try:
            while add(api, path, [[0, 0]], [number := next(numbers)], str(number)).is_success:
                acknowledged.append(number)
        except httpx.TransportError:
            pass

    callers = [threading.Thread(target=keep_adding) for _ in range(4)]
    for caller in callers:
        caller.start()
    wait_until(lambda: len(acknowledged) > 30, 60, "30 rows")
    kill()
    for caller in callers:
        caller.join()
    return acknowledged


def assert_kept_once(api, path, acknowledged):
    reply(add(api, path, [[0, 0]], [acknowledged[0]], str(acknowledged[0])))
    rewards = reply(api.http.get(f"{path}/rows?limit=10000"))["rewards"]
    assert len(rewards) == len(set(rewards))
    assert set(acknowledged) <= set(rewards)


def test_rows_survive_a_killed_server_and_reach_another(embedded, name):
    with Api(data_dir=embedded.folder / "data") as doomed:
        path = create(doomed, name)
        acknowledged = add_until_killed(doomed, path, doomed.kill)
    assert_kept_once(embedded, path, acknowledged)


def test_rows_survive_a_killed_redis(name):
    with RedisServer(durable=True) as redis, Api(redis_url=redis.url) as api:
        path = create(api, name)
        acknowledged = add_until_killed(api, path, redis.kill)
        redis.start()
        wait_until(lambda: api.http.get(f"{path}/rows").is_success, 60, "Redis")
        assert_kept_once(api, path, acknowledged)


def test_a_study_of_version_1_opens():
    head, *entries = msgspec.msgpack.decode(FIXTURE.read_bytes())
    study = Study(stored.unpack(head, Head))
    for entry in entries:
        study.apply(stored.unpack(entry, Entry))
    assert study.describe() == {
        "name": "first/é",
        "sizes": (2, 300),
        "deterministic": True,
        "ordered": (False, True),
        "minimize": False,
        "created_at": "2023-11-14T22:13:20Z",
        "evaluations": 4,
        "failed": 1,
        "pending": 0,
    }
    best = study.rows.document_of(study.rows.highest())
    assert best == {"sample": [0, 299], "reward": 2.5, "interval": 0}
    assert study.pending(now=1.7e9).tolist() == [[1, 7]]
    assert study.rows.suggested_at.tolist() == [-1, -1, -1, 3, -1]
    with pytest.raises(Conflict):
        study.news(Added(np.zeros((1, 2)), np.zeros(1), "request k", "other rows"))
    with pytest.raises(UnknownFormat):
        stored.unpack(b"\x03" + entries[0][1:], Entry)


def test_reservations_of_version_1_open():
    study = study_of([2])
    for entry in msgspec.msgpack.decode(
        (FIXTURE.parent / "study_reservations.v1.bin").read_bytes()
    ):
        study.apply(stored.unpack(entry, Entry))
    assert [(each.request, each.rows) for each in study.reserved.values()] == [("b" * 32, 16)]


def test_after_a_failover_every_api_has_the_rows_that_redis_has():
    options = ("--unixsocket", "redis.sock", "--repl-diskless-sync-delay", 0)
    with ExitStack() as stack:
        old, new = (stack.enter_context(RedisServer(*options, durable=True)) for _ in range(2))
        replica = stack.enter_context(Redis.from_url(new.url))
        # A symbolic link stands in for a name that DNS points at the primary.
        (address := new.folder / "primary").symlink_to(old.folder / "redis.sock")
        first, second = (stack.enter_context(Api(redis_url=f"unix://{address}")) for _ in range(2))
        path = "/v1/studies/failover"
        assert first.http.put(path, json={"sizes": [2, 2], "deterministic": True}).is_success
        reply(add(first, path, [[0, 0]], [1]))
        replica.replicaof("127.0.0.1", old.port)
        wait_until(lambda: replica.info()["master_link_status"] == "up")
        replica.replicaof("NO", "ONE")
        reply(add(first, path, [[0, 1]], [2]))

        old.kill()
        address.unlink()
        address.symlink_to(new.folder / "redis.sock")
        wait_until(lambda: add(second, path, [[1, 1]], [3]).is_success)
        wait_until(lambda: first.http.get(f"{path}/rows").is_success)
        for api in (first, second):
            assert reply(api.http.get(f"{path}/rows"))["rewards"] == [1, 3]
        assert add(first, path, [[1, 1]], [4]).status_code == 409


def test_a_study_of_version_2_opens():
    head, *entries = msgspec.msgpack.decode((FIXTURE.parent / "study.v2.bin").read_bytes())
    study = Study(stored.unpack(head, Head))
    for entry in entries:
        study.apply(stored.unpack(entry, Entry))
    assert repr(study.definition.variables[2].values) == "('é', 1, True, 0.5)"
    assert study.rows.document_of(study.rows.highest()) == {
        "sample": [104, 1, 0],
        "settings": {"rate": 0.0123, "units": 32, "kind": "é"},
        "reward": 2,
        "interval": 0,
    }
    assert (study.evaluations, study.pending(1.7e9).tolist(), study.reserved) == (2, [[2] * 3], {})
