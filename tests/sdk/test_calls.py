"""Every call against a real server, through both clients."""

import asyncio
import inspect
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradmill
from gradmill import AsyncClient, Client, RunState, serve_reward
from gradmill.fields import RewardSource, RewardTraits
from gradmill_protocol import requests
from tests.service.wire import metric

LOGITS, TABLE = [0, 1, 0.5], np.array([1.0, 2.0, 3.0])
GRADIENT = pytest.approx([-0.208845, -0.061219, 0.270064], abs=1e-6)
SEEDED = {"estimator": "rloo", "samples": 32, "seed": 7}


class Awaited:
    """An AsyncClient, called as a Client is."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(
            getattr(self._client, name)(*args, **kwargs)
        )


@pytest.fixture(scope="module", params=["blocking", "async"])
def either(request, client):
    if request.param == "blocking":
        yield client
        return
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        awaited = Awaited(AsyncClient(client.session.url), runner)
        yield awaited
        awaited.close()


def test_both_clients_have_the_same_methods():
    for name in (name for name in dir(Client) if not name.startswith(("_", "local"))):
        blocking, awaiting = getattr(Client, name), getattr(AsyncClient, name)
        expected = inspect.signature(blocking)
        if name == "study":
            expected = expected.replace(return_annotation="AsyncStudy")
        assert inspect.signature(awaiting) == expected
        assert inspect.iscoroutinefunction(awaiting)


def test_the_keywords_of_a_reward_are_the_servers():
    assert RewardTraits.__annotations__.keys() == requests.RewardTraits.model_fields.keys()
    keywords = RewardTraits.__annotations__ | RewardSource.__annotations__
    assert keywords.keys() == requests.Reward.model_fields.keys()


def test_a_table(either):
    reply = either.estimate(LOGITS, table=TABLE)
    assert reply.gradient == GRADIENT
    assert reply.gradient.flags.writeable
    assert reply.expected_reward == pytest.approx(2.120872)
    assert (reply.estimator, reply.diagnostics.status) == ("exact", "exact")


def test_factors_as_mappings_or_pairs(either):
    payoff = np.array([[3, 0], [5, 1]])
    for factor in ({"variables": np.arange(2), "table": payoff}, ((0, 1), payoff)):
        gradient = either.estimate(np.zeros((2, 2)), factors=[factor]).gradient
        np.testing.assert_allclose(gradient, [[-0.375, 0.375], [0.875, -0.875]])


def test_every_route_gives_the_same_seeded_gradient(either):
    expected = pytest.approx(either.estimate(LOGITS, table=TABLE, **SEEDED).gradient)
    assert either.estimate(LOGITS, reward=TABLE.take, **SEEDED).gradient == expected
    ask = either.ask(LOGITS, **SEEDED)
    assert either.tell(ask, TABLE[ask.samples]).gradient == expected
    assert either.wait(either.submit(LOGITS, table=TABLE, **SEEDED)).gradient == expected
    with serve_reward(TABLE.take) as callback:
        assert either.estimate(LOGITS, url=callback.url, **SEEDED).gradient == expected


def test_a_batched_function_gets_the_problems(either):
    tables = np.stack([TABLE, -TABLE])
    gradient = either.estimate(
        [LOGITS, LOGITS],
        reward=lambda samples, problems: tables[problems, samples],
        batched=True,
        deterministic=True,
    ).gradient
    assert gradient[0] == GRADIENT
    assert -gradient[1] == GRADIENT


@pytest.mark.parametrize(
    "reward",
    [lambda x: x == 1, lambda x: [bool(v) for v in x], lambda x: tuple(np.float32(v) for v in x)],
)
def test_a_function_may_answer_in_any_form(client, reward):
    reply = client.estimate([0, 0], reward=reward, deterministic=True)
    assert reply.gradient == pytest.approx([-0.25, 0.25])


def test_a_differentiable_function(either):
    def reward(points):
        return points @ TABLE, np.broadcast_to(TABLE, points.shape)

    request = SEEDED | {"estimator": "gumbel_softmax", "differentiable": True}
    expected = either.estimate(LOGITS, table=TABLE, **request).gradient
    assert either.estimate(LOGITS, reward=reward, **request).gradient == pytest.approx(expected)
    with pytest.raises(gradmill.InvalidRequest, match=r"Return \(rewards, gradients\)"):
        either.estimate(LOGITS, reward=lambda points: points @ TABLE, **request)


def test_a_functions_own_exception_passes_through(either):
    with pytest.raises(KeyError):
        either.estimate(LOGITS, reward=lambda samples: {}["missing"])


@pytest.mark.parametrize("estimator", ["rloo", "gumbel_softmax"])
def test_a_function_that_raises_leaves_no_ask_open(either, embedded, estimator):
    def broken(rows):
        raise KeyError

    open_asks, state = 'gradmill_store_entries{store="asks"}', RunState()
    before = metric(embedded, open_asks)
    with pytest.raises(KeyError):
        either.estimate(LOGITS, broken, estimator=estimator, differentiable=True, state=state)
    assert (metric(embedded, open_asks), state.text) == (before, "new")


def test_a_refused_answer_can_be_corrected_without_evaluating_again(either):
    with pytest.raises(gradmill.InvalidRequest, match=r"row \d") as raised:
        either.estimate(LOGITS, reward=np.array([1, 2, np.nan]).take, deterministic=True)
    ask, mended = raised.value.ask, np.nan_to_num(raised.value.answer["rewards"], nan=3)
    assert either.tell(ask, mended).gradient == GRADIENT
    with pytest.raises(gradmill.Conflict):
        either.tell(ask.id, mended + 1)


def test_rollouts(either):
    advantages = either.rollouts([True] * 3 + [False] * 5).advantages
    assert advantages == pytest.approx([0.7143] * 3 + [-0.4286] * 5, abs=1e-4)
    reply = either.rollouts([[1, 0]], logits=np.zeros((1, 2, 2)), actions=[[0, 1]], baseline="none")
    assert reply.gradient.tolist() == [[[0.5, -0.5], [0, 0]]]
    critic = {"name": "gae", "values": np.array([[0.5, 0.0]]), "lambda": 1}
    assert either.rollouts([[2.0]], baseline=critic).advantages.tolist() == [[1.5]]


def test_compare_and_the_catalog(either):
    reply = either.compare(LOGITS, table=TABLE + 9, estimators=["reinforce", "rloo"], seed=1)
    assert [result.estimator for result in reply.results] == ["rloo", "reinforce"]
    assert {"auto", "rloo"} <= {entry.name for entry in either.estimators()}
    assert either.ready()


def test_a_ready_made_document(either):
    reply = either.send("/v1/estimate", {"logits": LOGITS, "reward": {"table": [1, 2, 3]}})
    assert reply["gradient"] == GRADIENT
    assert reply["diagnostics"]["stderr"].tolist() == [0, 0, 0]


def test_a_job_can_be_found_again_waited_for_and_cancelled(either):
    release = threading.Event()
    with serve_reward(lambda samples: release.wait(60) and samples) as callback:
        key = f"job-{callback.port}"
        job = either.submit(LOGITS, url=callback.url, idempotency_key=key)
        assert either.submit(LOGITS, url=callback.url, idempotency_key=key).id == job.id
        with pytest.raises(gradmill.DeadlineExceeded, match="Wait again"):
            either.wait(job, timeout_s=0.05)
        either.cancel(job)
        assert either.job(job.id, wait_s=30).status == "cancelled"
        with pytest.raises(gradmill.JobCancelled):
            either.wait(job)
        release.set()


def test_a_failed_job_raises_its_own_error(either):
    with serve_reward(lambda samples: [0]) as callback, pytest.raises(gradmill.CallbackFailed):
        either.wait(either.submit(LOGITS, url=callback.url))
    with pytest.raises(gradmill.NotFound):
        either.job("no such job?")


def test_run_state_follows_every_route(either):
    request = SEEDED | {"estimator": "reinforce"}
    by_hand = ["new"]
    for _ in range(4):
        by_hand.append(either.estimate(LOGITS, table=TABLE, state=by_hand[-1], **request).state)
    assert len(set(by_hand)) == 5

    state = RunState()
    either.estimate(LOGITS, table=TABLE, state=state, **request)
    assert state.text == by_hand[1]
    either.estimate(LOGITS, reward=TABLE.take, state=state, **request)
    assert state.text == by_hand[2]
    ask = either.ask(LOGITS, state=state, **request)
    with pytest.raises(gradmill.InvalidRequest):
        either.tell(ask, [1])
    either.tell(ask, TABLE[ask.samples])
    assert state.text == by_hand[3]
    either.wait(either.submit(LOGITS, table=TABLE, state=state, **request))
    assert state.text == by_hand[4]


def test_a_body_of_several_pieces(either):
    table = np.arange(300_001, dtype=np.float64)
    gradient = either.estimate(np.zeros_like(table), table=table).gradient
    np.testing.assert_allclose(gradient, (table - table.mean()) / len(table), atol=1e-9)


async def test_an_async_function_needs_the_async_client(client):
    async def reward(samples):
        return TABLE[samples]

    async with AsyncClient(client.session.url) as awaiting:
        calls = (awaiting.estimate(LOGITS, reward=reward, deterministic=True) for _ in range(8))
        assert [reply.gradient for reply in await asyncio.gather(*calls)] == [GRADIENT] * 8
    with pytest.raises(gradmill.InvalidRequest, match="AsyncClient"):
        client.estimate(LOGITS, reward=reward)


def test_an_async_client_outlives_its_event_loop(client):
    awaiting = AsyncClient(client.session.url, retries=0)
    assert [asyncio.run(awaiting.ready()) for _ in range(2)] == [True, True]


async def test_a_cancelled_call_leaves_the_client_usable(client):
    release = threading.Event()
    async with AsyncClient(client.session.url, retries=0) as awaiting:
        with serve_reward(lambda samples: release.wait(60) and samples) as callback:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(awaiting.estimate(LOGITS, url=callback.url), 0.2)
            release.set()
        assert (await awaiting.estimate(LOGITS, table=TABLE)).gradient == GRADIENT


async def test_a_port_that_refuses_connections():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert not Client(url).ready()
        with pytest.raises(gradmill.ConnectionFailed, match=f"Cannot connect to {url}"):
            await AsyncClient(url, retries=0).estimators()


def own_answers(client, first):
    values = list(range(first, first + 30))
    return [client.estimate([0], table=[value]).expected_reward for value in values] == values


def test_threads_that_share_a_client_get_their_own_answers(client):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(own_answers, [client] * 4, range(0, 400, 100)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_its_own_answers(client):
    with Client(client.session.url, retries=0) as shared:
        assert shared.ready()
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if own_answers(shared, 100) else 1)
            finally:
                os._exit(2)
        assert own_answers(shared, 0)
    assert os.waitpid(child, 0)[1] == 0
