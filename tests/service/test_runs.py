"""Training runs over HTTP and through the SDK, in both server modes."""

import lzma
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from urllib.parse import quote

import msgspec
import numpy as np
import pytest
import torch
from scipy.special import softmax

import gradmill.torch
from gradmill import Client, Conflict, NotFound, RunState
from gradmill_protocol.runs import Run
from gradmill_queue import QueueSettings, formats, open_queue
from gradmill_queue.records import Key, Put
from testbed.callbacks import CallbackServer
from testbed.processes import Api, Pool, wait_until
from tests.service.wire import THREE_ARMS, post, problem, reply

FIXTURE = Path(__file__).parents[1] / "fixtures/training_run.v1.bin.xz"
LOGITS = np.array([[0.0, 1.0, 0.5], [0.3, -0.4, 0.0], [0.0, 0.0, 0.0]])
TABLE = np.array([[1.0, 2.0, 3.0], [0.0, 4.0, 1.0], [2.0, 0.0, 1.0]])
EPISODES = {"logits": np.zeros((4, 2)), "actions": [0, 1, 1, 0]}


def earned(samples):
    return TABLE[np.arange(3), samples].sum(1)


@pytest.fixture
def sdk(server):
    with Client(server.url, "") as client:
        yield client


def test_a_run_gives_the_replies_of_a_state(sdk, name):
    state, fields = RunState(), {"samples": 8, "seed": 1}
    carried = [sdk.estimate(LOGITS, earned, state=state, **fields) for _ in range(4)]
    filed = [sdk.estimate(LOGITS, earned, run=name, **fields) for _ in range(4)]
    np.testing.assert_array_equal([r.gradient for r in filed], [r.gradient for r in carried])
    assert len({r.gradient.tobytes() for r in filed}) == 4
    assert [(r.run.steps, r.run.evaluations, r.state) for r in filed] == [
        (n, 8 * n, None) for n in (1, 2, 3, 4)
    ]
    rewards, chances = [r.expected_reward for r in filed], softmax(LOGITS, 1)
    summary = sdk.run(name)
    assert summary.model_dump(exclude={"scopes"}) == filed[-1].run.model_dump()
    assert (summary.status, summary.scopes) == ("starting", None)
    assert summary.expected_reward == pytest.approx(np.mean(rewards))
    assert summary.entropy == pytest.approx(-(chances * np.log(chances)).sum() / 3)
    lengths = sum(np.square(r.gradient).sum() for r in filed)
    assert summary.signal == pytest.approx(lengths / sum(r.diagnostics.variance for r in filed) - 1)
    assert [step.expected_reward for step in sdk.run_steps(name)] == pytest.approx(rewards)


def test_every_route_files_a_step(sdk, server, name):
    fields = {"run": name, "samples": 8}
    replies = [sdk.estimate(LOGITS, table=TABLE, **fields)]
    with CallbackServer(lambda call: {"rewards": earned(call.body["samples"]).tolist()}) as reward:
        replies += [sdk.estimate(LOGITS, url=reward.url, **fields)]
        job = sdk.submit(LOGITS, url=reward.url, idempotency_key=name, **fields)
        replies += [sdk.wait(job)]
        assert sdk.submit(LOGITS, url=reward.url, idempotency_key=name, **fields).id == job.id
    ask = sdk.ask(LOGITS, **fields)
    sdk.tell(ask, earned(ask.samples[:3]), rows=[0, 1, 2])
    replies += [sdk.tell(ask, earned(ask.samples))]
    assert sdk.tell(ask, earned(ask.samples)).run == replies[-1].run
    replies += [sdk.estimate(LOGITS, earned, run=name, samples=512, precision=0.3)]
    logits = torch.tensor(LOGITS, requires_grad=True)
    replies += [gradmill.torch.estimate(sdk, logits, lambda x: x.sum(1), **fields).reply]
    replies += [sdk.rollouts([1, 0, 0, 2], run=name, **EPISODES)]
    assert [each.run.steps for each in replies] == [1, 2, 3, 4, 5, 6, 7]
    plain = reply(post(server, "/v1/estimate", THREE_ARMS | {"run": f"{name}!"}))
    assert plain.keys() - reply(post(server, "/v1/estimate", THREE_ARMS)).keys() == {"run"}


def test_ppo_adds_to_the_latest_buffer_and_is_a_step_only_without_one(sdk, name):
    def update(run, old):
        return sdk.ppo(advantages=[1, -1, 1, 1], old_log_probs=[old] * 4, run=run, **EPISODES)

    sdk.rollouts([1, 0, 0, 2], run=name)
    updates = [update(name, old) for old in (-0.7, -1.5)]
    (step,) = sdk.run_steps(name)
    assert (step.updates, step.evaluations, step.expected_reward) == (2, 4, 0.75)
    assert step.approx_kl == pytest.approx(np.mean([u.diagnostics.approx_kl for u in updates]))
    assert (step.clip_fraction, step.entropy) == pytest.approx((0.5, math.log(2)))
    assert [update(f"{name}!", -0.7).run.steps for _ in range(2)] == [1, 2]


def test_a_step_of_another_problem_is_a_conflict(sdk, server, name):
    sdk.estimate(LOGITS, earned, run=name, samples=8)
    for change in ({"distribution": "bernoulli"}, {"estimator": "rloo"}, {"terms": 3}):
        with pytest.raises(Conflict, match="Name another run"):
            sdk.ask(LOGITS, run=name, **change)
    with pytest.raises(Conflict, match=r"categorical \[3, 3\].*categorical \[2, 3\]"):
        sdk.ask(LOGITS[:2], run=name)
    batch = {"table": [TABLE] * 2, "batched": True, "problem_ids": ["a", "b"]}
    assert sdk.estimate([LOGITS] * 2, run=name, **batch).run.steps == 2
    both = THREE_ARMS | {"run": name, "state": "new"}
    assert "not both" in problem(post(server, "/v1/estimate", both), 422)
    assert "`run`" in problem(post(server, "/v1/compare", THREE_ARMS | {"run": name}), 422)


def test_names_are_read_as_people_write_them(sdk, server, name):
    spellings = f"{name}/é 100%?", f" {name}/e\u0301 100%?\n"
    steps = [reply(post(server, "/v1/estimate", THREE_ARMS | {"run": s}))["run"] for s in spellings]
    assert [(run["name"], run["steps"]) for run in steps] == [(spellings[0], n) for n in (1, 2)]
    assert sdk.run(spellings[1]).steps == 2
    assert reply(server.http.get(f"/v1/runs/{quote(spellings[0], safe='')}/steps"))["next"] is None
    for faulty in ("", "x" * 1000, "a\0b"):
        detail = problem(post(server, "/v1/estimate", THREE_ARMS | {"run": faulty}), 422)
        assert "run's name" in detail


def test_older_steps_are_kept_and_come_in_pages(sdk, server, name):
    for step in range(100):
        sdk.rollouts([step, step + 1], run=name)
    assert [step.expected_reward for step in sdk.run_steps(name)] == list(np.arange(100) + 0.5)
    page = reply(server.http.get(f"/v1/runs/{name}/steps?limit=2&cursor=50"))
    assert ([step["step"] for step in page["steps"]], page["next"]) == ([51, 52], "52")
    (newest,) = sdk.runs(limit=1)
    assert (newest.name, newest.status, newest.entropy) == (name, "improving", None)


def test_a_run_shows_the_scopes_that_it_learned_and_scalars_are_flat(sdk, name):
    def terms(samples):
        return np.stack([samples[:, 0] + samples[:, 2], samples[:, 1]], 1)

    for _ in range(12):
        step = sdk.estimate(LOGITS, terms, terms=2, run=name, samples=64, seed=1)
    assert sdk.run(name).scopes == [[0, 2], [1]]
    assert sdk.run_steps(name)[-1].expected_terms == pytest.approx(step.expected_terms)
    scalars = step.scalars()
    assert {type(value) for value in scalars.values()} == {float}
    assert (scalars["terms/1"], scalars["run/steps"]) == (step.expected_terms[1], 12)


def test_scalars_average_over_the_problems_that_have_a_figure(client):
    batch = client.estimate(
        [LOGITS] * 2, lambda rows, problems: problems * earned(rows), batched=True, samples=8
    )
    assert np.isnan(batch.diagnostics.variance[0])
    assert batch.scalars()["variance"] == batch.diagnostics.variance[1]
    assert batch.scalars()["expected_reward"] == batch.expected_reward.mean()
    assert client.rollouts([1, 3]).scalars()["expected_return"] == 2
    assert "kl" not in client.ppo(advantages=[1, 0, 0, 1], **EPISODES).scalars()


@pytest.mark.parametrize(
    ("status", "logits", "fields"),
    [
        ("no_signal", LOGITS, {"table": np.ones((3, 3))}),
        ("no_signal", LOGITS, {"reward": lambda x: np.full(len(x), 0.1), "samples": 8}),
        ("no_signal", LOGITS.astype("f4"), {"table": np.full((3, 3), 0.1)}),
        ("no_signal", LOGITS, {"reward": lambda x, seeds: seeds / 7, "seeded": True, "samples": 8}),
        ("flat", LOGITS.astype("f4"), {"table": TABLE + 1e6}),
        ("settled", 50 * np.eye(3), {"table": TABLE}),
    ],
)
def test_statuses_that_need_no_trend(client, name, status, logits, fields):
    found = [client.estimate(logits, run=name, **fields).run.status for _ in range(20)]
    assert found == ["starting"] * 19 + [status]


def test_reals_settle_when_their_spread_is_a_fiftieth_of_the_first(client, name):
    def status(deviation):
        fields = {"distribution": "normal", "samples": 8, "run": name, "seed": 1}
        return client.estimate([0, math.log(deviation)], lambda x: x, **fields).run.status

    assert [status(deviation) for deviation in [100] + [2.1] * 20][-1] != "settled"
    assert [status(1.9) for _ in range(5)][-1] == "settled"


def test_a_run_that_is_deleted_under_an_ask_loses_no_reply(sdk, name):
    sdk.estimate(LOGITS, earned, run=name, samples=8)
    asks = [sdk.ask(LOGITS, run=name, samples=8, seed=1) for _ in range(3)]
    kept = sdk.tell(asks[0], earned(asks[0].samples))
    sdk.delete_run(name)
    orphans = [sdk.tell(asks[1], earned(asks[1].samples))]
    with pytest.raises(NotFound, match="no run named"):
        sdk.run(name)
    sdk.estimate([0, 0], table=[1, 2], run=name)
    orphans += [sdk.tell(asks[2], earned(asks[2].samples))]
    for orphan in orphans:
        np.testing.assert_array_equal(orphan.gradient, kept.gradient)
        assert "not filed" in orphan.run.advice
    assert sdk.estimate([0, 0], table=[1, 2], run=name).run.steps == 2


def test_overlapping_steps_are_counted_in_their_replies_and_in_repeats(sdk, name):
    asks = [sdk.ask(LOGITS, run=name, samples=8) for _ in range(3)]
    first, again = ([sdk.tell(ask, earned(ask.samples)).run for ask in asks] for _ in range(2))
    assert [run.steps for run in first] == [1, 2, 3]
    assert again == first


def assert_unbiased(replies):
    chances = softmax(LOGITS, 1)
    exact = chances * (TABLE - (chances * TABLE).sum(1, keepdims=True))
    gradients = np.array([each.gradient for each in replies])
    assert len(np.unique(gradients, axis=0)) == len(replies)
    errors = gradients.std(0, ddof=1) / math.sqrt(len(replies))
    assert (abs(gradients.mean(0) - exact) < 5.5 * errors).all()


def train(client, run, seed, steps):
    """With one seed throughout, so that only the run's count makes each step's draws new."""
    fields = {"run": run, "seed": seed, "samples": 16, "estimator": "reinforce"}
    return [client.estimate(LOGITS, earned, **fields) for _ in range(steps)]


def test_eight_callers_on_one_run_lose_no_step_and_add_no_bias(sdk, name):
    with ThreadPoolExecutor(8) as callers:
        replies = [*chain(*callers.map(lambda seed: train(sdk, name, seed, 20), range(8)))]
    assert sorted(each.run.steps for each in replies) == list(range(1, 161))
    assert [step.step for step in sdk.run_steps(name)] == list(range(1, 161))
    assert_unbiased(replies)


async def test_a_run_of_version_1_opens_and_goes_on(embedded, client):
    head, state, older = msgspec.msgpack.decode(lzma.decompress(FIXTURE.read_bytes()))
    run = formats.unpack(head, Run)
    async with open_queue(QueueSettings(data_dir=embedded.folder / "data")) as queue:
        await queue.records.put(Key("run", "", run.name), Put("runs", head, state))
        await queue.records.put(Key("run_steps", "", run.id), Put("run_steps", b"", older))
    summary, steps = client.run("first/é"), client.run_steps("first/é")
    assert (summary.steps, summary.evaluations, summary.status) == (1101, 4404, "flat")
    assert (sum(step.steps for step in steps), steps[0].steps, steps[-1].updates) == (1101, 2, 1)
    assert {len(step.expected_terms) for step in steps[:-1]} == {2}
    fields = {"estimator": "reinforce", "terms": 2, "samples": 4, "run": "first/é"}
    following = client.estimate(np.zeros((2, 3)), lambda rows: rows + 50, **fields)
    assert following.run.steps == 1102
    # Without the stored baseline of about 102, some entry would be over 8.
    assert abs(following.gradient).max() < 3


@pytest.fixture(scope="module", params=["embedded", "pool"])
def small(request):
    """A server with two keys and little room for runs, and a way to start it again."""
    settings = {"api_keys": "first,second", "max_run_bytes": 12_000, "max_runs": 8}
    if request.param == "embedded":
        with Api(**settings) as api:
            yield api, lambda: (api.stop(), api.start())
    else:
        with Pool(apis=1, workers=1, **settings) as pool:
            yield pool.apis[0], lambda: (pool.redis.kill(), pool.redis.start())


@pytest.fixture
def keyed(small):
    with Client(small[0].url, "first") as first, Client(small[0].url, "second") as second:
        yield first, second
        for client in (first, second):
            for run in client.runs():
                client.delete_run(run.name)


def test_two_keys_never_see_each_others_runs(keyed):
    first, second = keyed
    first.estimate(LOGITS, table=TABLE, run="ours")
    assert second.runs() == []
    for call in (second.run, second.run_steps, second.delete_run):
        with pytest.raises(NotFound):
            call("ours")
    assert second.estimate([0, 0], table=[1, 2], run="ours").run.steps == 1
    second.delete_run("ours")
    assert first.estimate(LOGITS, table=TABLE, run="ours").run.steps == 2


def test_a_run_and_its_state_survive_a_restart(small, keyed):
    (api, restart), state = small, RunState()
    fields = {"samples": 8, "seed": 1, "estimator": "reinforce"}
    carried = [keyed[0].estimate(LOGITS, earned, state=state, **fields) for _ in range(4)]
    for _ in range(3):
        keyed[0].estimate(LOGITS, earned, run="lasting", **fields)
    restart()
    api.wait_for_worker()
    last = keyed[0].estimate(LOGITS, earned, run="lasting", **fields)
    np.testing.assert_array_equal(last.gradient, carried[-1].gradient)
    assert [step.step for step in keyed[0].run_steps("lasting")] == [1, 2, 3, 4]


def test_a_full_store_loses_no_reply_and_adds_no_bias(keyed):
    first, second = keyed
    replies = train(first, "long", 1, 45)
    wait_until(lambda: "no room" in first.run("long").advice)
    replies += train(first, "long", 1, 15)
    assert [each.run.steps for each in replies] == list(range(1, 61))
    assert_unbiased(replies)
    assert "no room" not in train(second, "the other key's", 1, 1)[0].run.advice


def test_without_room_for_a_new_run_only_an_unpaid_step_is_refused(small, keyed):
    played = [keyed[0].rollouts([1, 3], run=f"run {number}") for number in range(8)]
    assert ["not filed" in each.run.advice for each in (played[0], played[-1])] == [False, True]
    assert played[-1].advantages.tolist() == [-2, 2]
    refused = post(small[0], "/v1/ask", {"logits": [0, 0], "run": "one more"})
    assert "Delete a run" in problem(refused, 429, "queue_full")
