"""Rows told as they finish, rows that fail, and the lists of asks and jobs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradmill import Client
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import read_tensor
from tests.service.wire import THREE_ARMS, post, post_packed, problem, reply, unpacked

ASK = {"logits": [[0, 1, 0.5]] * 2, "batched": True, "estimator": "rloo", "samples": 4, "seed": 1}
REWARDS = [1, 2, 3, 4, 8, 7, 6, 5]
WITH_NULL = [1, 2, 3, 4, 8, None, 6, 5]


def opened(server, **fields):
    """A function that tells a new ask."""
    ask = reply(post(server, "/v1/ask", ASK | fields))
    return lambda **body: post(server, "/v1/tell", {"id": ask["id"], **body})


def test_rows_told_in_parts_give_the_whole_tells_reply(server):
    expected, tell = reply(opened(server)(rewards=REWARDS)), opened(server)
    assert reply(tell(rows=[7, 0.0, 7], rewards=[5, 1, 5]), 202)["missing"] == 6
    assert reply(tell(rows=[0], rewards=[1]), 202)["missing"] == 6
    assert "Row 7" in problem(tell(rows=[1, 7], rewards=[2, 0]), 409, "conflict")
    assert "Row 1" in problem(tell(rows=[1, 1], rewards=[2, 0]), 409, "conflict")
    assert "Row 0" in problem(tell(rewards=[0, *REWARDS[1:]]), 409, "conflict")
    assert "row 5, of problem 1" in problem(tell(rows=[1, 5], rewards=[2, None]), 422)
    assert "row 1, of problem 0" in problem(tell(on_missing="refuse"), 422)
    assert reply(tell(rows=[], rewards=[]), 202)["missing"] == 6
    for _ in range(2):
        assert reply(tell(rows=[1, 2, 3, 4, 5, 6], rewards=REWARDS[1:7])) == expected
    assert reply(tell(rewards=REWARDS)) == reply(tell(on_missing="drop")) == expected
    problem(tell(rows=[3], rewards=[0]), 409, "conflict")


def test_of_many_tells_at_once_the_last_gets_the_reply(server):
    rewards = np.arange(32.0).tolist()
    expected, tell = reply(opened(server, samples=16)(rewards=rewards)), opened(server, samples=16)
    with ThreadPoolExecutor(16) as threads:
        told = list(threads.map(lambda row: tell(rows=[row], rewards=[rewards[row]]), range(32)))
    assert [each.json() for each in told if each.status_code == 200] == [expected]
    assert sorted(e.json()["missing"] for e in told if e.status_code == 202) == [*range(1, 32)]


@pytest.mark.parametrize("on_missing", [-2, "Drop"])
def test_every_way_to_leave_a_row_out_gives_one_reply(server, on_missing):
    expected = reply(opened(server, reward={"on_missing": on_missing})(rewards=WITH_NULL))
    assert expected["diagnostics"]["missing"] == [0, 1]
    assert expected["unbiased"] == (on_missing == -2)
    overridden = opened(server, reward={"on_missing": 100})
    assert reply(overridden(rewards=WITH_NULL, on_missing=on_missing)) == expected
    tell = opened(server)
    reply(tell(rows=[0, 1, 2, 3, 4, 6, 7], rewards=[1, 2, 3, 4, 8, 6, 5]), 202)
    assert reply(tell(on_missing=on_missing)) == reply(tell(on_missing=on_missing)) == expected
    problem(tell(on_missing=3), 409, "conflict")
    problem(tell(rows=[5], rewards=[7]), 409, "conflict")


@pytest.mark.parametrize("gradient", [None, [None, None, None], [9, 9, 9]])
def test_a_failed_row_earns_the_number_and_has_no_slope(embedded, gradient):
    fields = {"estimator": "gumbel_softmax", "reward": {"differentiable": True, "on_missing": -2}}
    slopes = [[1, 2, 3]] * 5, [[1, 2, 3]] * 2
    failed = opened(embedded, **fields)(
        rewards=WITH_NULL, gradients=[*slopes[0], gradient, *slopes[1]]
    )
    plain = opened(embedded, **fields)(
        rewards=[1, 2, 3, 4, 8, -2, 6, 5], gradients=[*slopes[0], [0, 0, 0], *slopes[1]]
    )
    assert reply(failed)["gradient"] == reply(plain)["gradient"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "rewards is missing"),
        ({"rows": [0], "on_missing": "drop"}, "rewards is missing"),
        ({"rows": [8], "rewards": [1]}, "rows[0] is 8"),
        ({"rows": [0, -1], "rewards": [1, 1]}, "rows[1] is -1"),
        ({"rows": [0.5], "rewards": [1]}, "rows[0] is 0.5"),
        ({"rows": [True], "rewards": [1]}, "boolean"),
        ({"rows": 0, "rewards": 1}, "list of indices"),
        ({"rows": [0, 1], "rewards": [1]}, "2 rows"),
        ({"rewards": REWARDS, "on_missing": "skip"}, '"drop"'),
        ({"rewards": REWARDS, "on_missing": True}, '"drop"'),
        ({"rewards": [1e200] * 8, "on_missing": "drop"}, "row 0"),
    ],
)
def test_a_wrong_tell_is_explained(embedded, body, words):
    assert words in problem(opened(embedded)(**body), 422)


def test_an_ask_has_its_seed_and_can_be_deleted(server):
    first = reply(post(server, "/v1/ask", ASK | {"seed": None, "samples": 64}))
    again = reply(post(server, "/v1/ask", ASK | {"seed": first["seed"], "samples": 64}))
    assert first["samples"] == again["samples"]
    deleted = server.http.delete(f"/v1/asks/{first['id']}")
    assert (deleted.status_code, deleted.content) == (204, b"")
    problem(server.http.delete(f"/v1/asks/{first['id']}"), 404)
    problem(post(server, "/v1/tell", {"id": first["id"], "on_missing": 0}), 404)


def test_lists_hold_a_keys_own_newest_first_in_pages(start_api):
    api = start_api(api_keys="lister,other")
    asks = [reply(post(api, "/v1/ask", ASK))["id"] for _ in range(4)]
    reply(post(api, "/v1/tell", {"id": asks.pop(1), "rewards": REWARDS}))
    jobs = [reply(post(api, "/v1/jobs", THREE_ARMS), 202)["id"] for _ in range(3)]
    other = {"Authorization": "Bearer other"}
    for name, made in (("asks", asks), ("jobs", jobs)):
        first = reply(api.http.get(f"/v1/{name}?limit=2"))
        last = reply(api.http.get(f"/v1/{name}?limit=2&cursor={first['next']}"))
        assert [item["id"] for item in first[name] + last[name]] == made[::-1]
        assert last["next"] is None
        assert reply(api.http.get(f"/v1/{name}", headers=other))[name] == []
        for query in ("limit=0", "limit=many", "cursor=x"):
            problem(api.http.get(f"/v1/{name}?{query}"), 422)
    problem(api.http.delete(f"/v1/asks/{asks[0]}", headers=other), 404)
    problem(api.http.post(f"/v1/jobs/{jobs[0]}/resume", headers=other), 404)


@pytest.mark.parametrize(("categories", "dtype"), [(256, "uint8"), (257, "int32")])
def test_samples_are_bytes_only_on_request_and_where_they_fit(embedded, categories, dtype):
    logits = [0] * (categories - 1) + [9]
    plain, compact = (
        reply(post_packed(embedded, "/v1/ask", {"logits": logits, "seed": 1, **fields}))["samples"]
        for fields in ({}, {"compact_samples": True})
    )
    assert (plain["dtype"], compact["dtype"]) == ("int32", dtype)
    with Client(embedded.url) as client:
        samples = client.ask(logits, seed=1).samples
    assert samples.dtype == np.int32
    assert samples.tolist() == unpacked(compact).tolist() == unpacked(plain).tolist()


@pytest.mark.parametrize("distribution", ["bernoulli", {"name": "subset", "k": 2}])
def test_compact_bits_are_eight_to_a_byte_and_numbers_in_json(server, distribution):
    request = {"logits": [0.5] * 11, "distribution": distribution, "samples": 9, "seed": 1}
    plain = reply(post(server, "/v1/ask", request))["samples"]
    request["compact_samples"] = True
    assert repr(reply(post(server, "/v1/ask", request))["samples"]) == repr(plain)
    packed = reply(post_packed(server, "/v1/ask", request))["samples"]
    digits = "".join(f"{byte:08b}" for byte in packed["data"])
    assert (packed["dtype"], packed["shape"]) == ("bits", [9, 11])
    assert digits == "".join(str(bit) for row in plain for bit in row) + "00000"
    assert read_tensor(packed, "actions", Limits()).tolist() == plain
    with Client(server.url) as client:
        samples = client.ask([0.5] * 11, distribution=distribution, samples=9, seed=1).samples
    assert (samples.dtype, samples.tolist()) == (np.int32, plain)


def test_errors_name_the_asks_row_and_say_when_it_is_late(embedded):
    tell = opened(embedded)
    assert "In row 6, rewards[1]" in problem(tell(rows=[2, 6], rewards=[1, 1e300]), 422)
    reply(tell(rows=[2], rewards=[1]), 202)
    reply(tell(on_missing="drop"))
    assert "without a reward for row 6" in problem(tell(rows=[6], rewards=[1]), 409, "conflict")
