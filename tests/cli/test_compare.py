"""`gradmill compare`."""

import json
import os
import pty
import subprocess
import termios

import matplotlib.image
import pytest

from testbed.callbacks import CallbackServer, rewards_from
from testbed.processes import GRADMILL, environment
from tests.cli.running import message_of
from tests.service.wire import THREE_ARMS, post, reply

REQUEST = {
    "logits": [0.5, -1, 0, 1],
    "distribution": "bernoulli",
    "reward": {"table": [[5, 6], [5, 7], [6, 5], [5, 5]]},
    "samples": 32,
    "repeats": 6,
    "seed": 1,
}
NAMED = REQUEST | {"estimators": ["reinforce", {"name": "reinforce", "baseline": 21}, "exact"]}


def first_column(done):
    assert done.returncode == 0, done.stderr
    return [line.split()[0] for line in done.stdout.split("\n\n")[1].splitlines()[1:]]


def test_the_table_lists_the_best_first(gradmill, saved, embedded):
    done = gradmill("compare", saved(NAMED), url=embedded.url)
    assert first_column(done) == ["exact", "reinforce(baseline=21.0)", "reinforce"]


def test_it_finds_what_one_request_to_the_api_finds(gradmill, saved, embedded):
    def figures(answer):
        return {r["estimator"]: r | {"seconds": 0} for r in answer["results"]}

    request = REQUEST | {"repeats": 2, "estimator": {"name": "reinforce", "baseline": 21}}
    printed = json.loads(gradmill("compare", saved(request), "--json", url=embedded.url).stdout)
    assert figures(printed) == figures(reply(post(embedded, "/v1/compare", request)))
    errors = [result["mse"] for result in printed["results"]]
    assert errors == sorted(errors)


def test_a_tables_default_samples_rise_as_in_the_api(gradmill, saved, embedded):
    request = {"logits": [0] * 300, "reward": {"table": list(range(300))}, "repeats": 2}
    done = gradmill("compare", saved(request | {"estimators": ["rloo", "ram"]}), url=embedded.url)
    assert first_column(done) == ["ram", "rloo"]
    assert "at 2,400 samples" in done.stdout


def test_it_says_which_estimators_it_left_out(gradmill, saved, embedded):
    with CallbackServer(rewards_from(lambda samples: samples.sum(-1))) as callback:
        request = REQUEST | {"reward": {"url": callback.url}, "samples": 4, "repeats": 2}
        done = gradmill("compare", saved(request), url=embedded.url)
    assert "rloo" in first_column(done)
    assert "no exact gradient" in done.stdout
    unsuited, too_few = done.stderr.splitlines()
    assert "gumbel_softmax" in unsuited and "ram" in too_few


def test_a_named_estimator_that_cannot_run_is_an_error(gradmill, saved, embedded):
    done = gradmill(
        "compare", saved(NAMED | {"samples": 2, "estimators": ["rloo", "ram"]}), url=embedded.url
    )
    assert "samples" in message_of(done)
    done = gradmill("compare", saved(NAMED | {"estimators": ["rloo", "rlo"]}), url=embedded.url)
    assert "estimators[1]" in message_of(done)


def test_the_plot_holds_a_line_for_each_estimator(gradmill, saved, embedded, tmp_path):
    file, picture = saved(NAMED, "$cost$.json"), tmp_path / "errors.png"
    assert first_column(gradmill("compare", file, "--plot", picture, url=embedded.url))
    left_half = (pixels := matplotlib.image.imread(picture))[:, : pixels.shape[1] // 2, :3]
    for colour in matplotlib.colormaps["tab10"].colors[1:3]:
        assert (abs(left_half - colour).max(-1) < 0.01).sum() > 200


@pytest.mark.parametrize("estimators", [["exact"], ["ram"]])
def test_a_plot_of_exact_results_alone(gradmill, saved, embedded, tmp_path, estimators):
    file = saved(THREE_ARMS | {"estimators": estimators, "repeats": 2})
    assert gradmill("compare", file, "--plot", tmp_path / "a.svg", url=embedded.url).stderr == ""
    assert "exact" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(("name", "words"), [("a.txt", ".png"), ("absent/a.png", "folder")])
def test_a_bad_plot_path_costs_no_evaluations(gradmill, saved, embedded, tmp_path, name, words):
    with CallbackServer(rewards_from(lambda samples: samples.sum(-1))) as callback:
        file = saved(REQUEST | {"reward": {"url": callback.url}})
        done = gradmill("compare", file, "--plot", tmp_path / name, url=embedded.url)
    assert words in message_of(done)
    assert callback.calls == []


def test_a_terminal_shows_progress(saved, embedded):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*GRADMILL, "compare", saved(NAMED)]
    subprocess.run(command, env=environment(url=embedded.url), stderr=terminal, check=True)
    shown = os.read(screen, 2**16).decode()
    for descriptor in (screen, terminal):
        os.close(descriptor)
    assert "succeeded 100%" in shown


def test_it_says_the_cost_first_and_can_go_on_after_a_failure(gradmill, saved, embedded):
    def handler(call):
        return {"rewards": None if len(callback.calls) == 4 else call.array("samples").sum(-1)}

    with CallbackServer(handler) as callback:
        reward = {"url": callback.url, "max_rows": 32}
        file = saved(REQUEST | {"reward": reward, "estimators": ["rloo", "disarm"]})
        failed = gradmill("compare", file, url=embedded.url)
        assert failed.stdout == "This calls back for up to 384 evaluations.\n"
        done = gradmill("compare", file, "--resume", failed.stderr.split()[-1], url=embedded.url)
    assert sorted(first_column(done)) == ["disarm", "rloo"]
    assert sum(call.rows for call in callback.calls) == 384 + 32
