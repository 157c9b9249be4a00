"""Each example, run by its own command against a real server."""

import json
import re
import sys

import pytest

from testbed.processes import Api
from tests.examples.running import SECRET, run


@pytest.fixture(scope="module")
def locked():
    """An embedded server that wants a key, and signs its callbacks."""
    with Api(api_keys="a-key-for-the-examples", callback_secret=SECRET) as api:
        yield api


def steps_of(api, title):
    runs = api.http.get("/v1/runs").json()["runs"]
    return next(run["steps"] for run in runs if run["name"].startswith(title))


def test_the_karate_club_is_cut_at_its_optimum(locked):
    assert run(locked, sys.executable, "karate.py").endswith("best cut: 61\n")


def test_the_karate_club_is_cut_at_its_optimum_by_two_workers_through_redis(pool):
    assert run(pool.apis[0], sys.executable, "karate.py").endswith("best cut: 61\n")


def test_node_solves_cart_pole(locked):
    assert re.search(r"solved after \d+ episodes", run(locked, "node", "cartpole.mjs"))


def test_node_learns_stock_levels_from_seeds_and_terms(locked):
    costs = re.search(r"a day: ([\d.]+), against ([\d.]+)", run(locked, "node", "stock.mjs"))
    assert float(costs[1]) < float(costs[2])


def test_a_torch_policy_solves_cart_pole(locked, python):
    assert re.search(r"solved after \d+ episodes", python(locked, "cartpole.py"))


def test_cpp_places_eight_queens(locked, tmp_path):
    output = run(locked, "make", "--no-print-directory", "-C", "queens", f"BUILD={tmp_path}")
    queens = list(enumerate(line.index("Q") for line in output.splitlines()[-8:]))
    for lines in ({c for _, c in queens}, {c + r for r, c in queens}, {c - r for r, c in queens}):
        assert len(lines) == 8
    assert steps_of(locked, "eight queens") > 0


@pytest.mark.parametrize(("script", "models"), [("vae.py", 5), ("vae_two_layers.py", 1)])
def test_the_vaes_learn(locked, python, tmp_path, script, models):
    plot = tmp_path / "vae.png"
    options = ["--plot", plot] if script == "vae.py" else []
    output = python(locked, script, "--steps", 30, *options)
    bounds = re.findall(r"ELBO from (\S+) to (\S+)", output)
    assert [float(last) > float(first) + 5 for first, last in bounds] == [True] * models
    assert plot.exists() if options else steps_of(locked, "two-layer VAE") == 30


def test_the_curl_tour_visits_every_endpoint(locked):
    _, *parts = re.split(r"^== (.*)\n", run(locked, "./tour.sh"), flags=re.MULTILINE)
    calls = [re.sub(r"(jobs|asks)/[^/]+", r"\1/{id}", call) for call in parts[::2]]
    calls = [re.sub(r"(runs|studies)/[^/]+", r"\1/{name}", call) for call in calls]
    replies = dict(zip(calls, parts[1::2], strict=True))
    paths = locked.http.get("/openapi.json").json()["paths"]
    del paths["/v1/callback-secret"]  # The tour prints every reply.
    assert set(replies) == {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    exact = [-0.208845, -0.061219, 0.270064]
    for call in ("POST /v1/estimate", "POST /v1/tell"):
        assert json.loads(replies[call])["gradient"] == pytest.approx(exact, abs=1e-6)
    assert json.loads(replies["GET /v1/jobs/{id}"])["status"] == "succeeded"
    study = json.loads(replies["GET /v1/studies/{name}"])
    assert (study["evaluations"], study["pending"]) == (2, 0)
