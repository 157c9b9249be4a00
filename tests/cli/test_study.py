import asyncio
import json
import uuid

import matplotlib.image
import numpy as np
import pytest

from gradmill import Client
from gradmill_cli.plots import value_effects, variable_effects
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.variables import Variable
from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.studies import Address
from gradmill_service.access import owner_of_key
from tests.cli.running import message_of


@pytest.fixture
def study(embedded):
    with Client(embedded.url, "") as client:
        study = client.study(f"$x^ {uuid.uuid4().hex}", sizes=[2, 3], deterministic=True)
        study.add([[0, 1], [1, 2], [1, 0]], [0.25, 2, None])
        yield study


def test_list_and_show(gradmill, embedded, study):
    listed = gradmill("study", url=embedded.url).stdout.splitlines()
    assert listed[1].split()[1:] == ["2", "3", "2", *study.name.split()]
    shown = gradmill("study", study.name).stdout
    assert "evaluations  3 (1 failed)" in shown
    assert "best sample  1 2" in shown
    assert json.loads(gradmill("study", study.name, "--json").stdout)["best"]["reward"] == 2
    assert "no study named" in message_of(gradmill("study", "none such"))
    assert "NAME" in message_of(gradmill("study", "--export", "-"))


def test_export(gradmill, embedded, study, tmp_path):
    done = gradmill("study", study.name, "--export", "-", url=embedded.url)
    assert done.stdout == "x0,x1,reward\n0,1,0.25\n1,2,2.0\n1,0,\n"
    gradmill("study", study.name, "--export", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows == {"samples": [[0, 1], [1, 2], [1, 0]], "rewards": [0.25, 2, None]}


def test_plot(gradmill, embedded, study, tmp_path):
    assert not gradmill("study", study.name, "--plot", tmp_path / "a.png", url=embedded.url).stderr
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.05


def test_a_variable_is_not_credited_with_the_gains_of_another():
    rng = np.random.default_rng(0)
    first = rng.integers(2, size=2000)
    samples = np.stack([first, first ^ (rng.random(2000) < 0.1)], 1)
    real, idle = value_effects(samples, 7 + 3.0 * first, [3, 2])
    assert (real[1] - real[0], idle[1] - idle[0]) == pytest.approx((3, 0), abs=0.05)
    assert np.isnan(real[2])


def test_an_ordered_variable_with_a_row_for_each_value_takes_no_credit_for_noise():
    rng = np.random.default_rng(0)
    samples = rng.integers(998, size=(300, 2))
    rewards = samples[:, 0] / 100 + rng.normal(size=300)
    (real, idle), bests = variable_effects(
        samples, rewards, [Variable("x", tuple(range(998)), True)] * 2
    )
    assert (real, idle) == pytest.approx((8, 0), abs=1)
    assert bests[0] == "800 to 997"


@pytest.mark.parametrize("in_pool", [False, True])
def test_hand_over(gradmill, redis_server, tmp_path, in_pool):
    redis = {"redis_url": redis_server.url, "redis_prefix": uuid.uuid4().hex}
    store = redis if in_pool else {"data_dir": tmp_path}

    async def names_after_creating(key, *names):
        async with open_queue(QueueSettings(**store)) as queue:
            studies, owner = queue.studies, owner_of_key(key)
            for name in names:
                definition = Definition((2,), True, (False,))
                await studies.create(Address(owner, name), definition, shared=False)
            return {head.name for head in (await studies.page(owner, 10, None)).items}

    asyncio.run(names_after_creating("old", "a", "both"))
    asyncio.run(names_after_creating("new", "both"))
    assert "both keys" in message_of(gradmill("study", "--hand-over", api_key="new", **store))
    assert "no studies" in message_of(gradmill("study", "--hand-over", old_api_key="typo"))
    done = gradmill("study", "--hand-over", old_api_key="old")
    assert (done.returncode, done.stdout) == (1, "Handed over 1 of 2 studies.\n")
    assert "'both'" in done.stderr
    assert asyncio.run(names_after_creating("new")) == {"a", "both"}
    assert asyncio.run(names_after_creating("old")) == {"both"}
