"""Each example, run by its own command against a real server."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import environment

EXAMPLES = Path(__file__).parents[2] / "clients" / "examples"


def run(server, *command):
    ended = subprocess.run(
        [str(word) for word in command],
        env=environment(url=server.url),
        cwd=EXAMPLES,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture
def python(monkeypatch, capsys):
    """Runs a script as `python` does, but in this process: torch takes seconds to import."""

    def run_script(server, script, *arguments):
        monkeypatch.setenv("GRADMILL_URL", server.url)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_the_karate_club_is_cut_at_its_optimum(server):
    assert run(server, sys.executable, "karate.py").endswith("best cut: 61\n")


def test_node_solves_cart_pole(embedded):
    assert re.search(r"solved after \d+ episodes", run(embedded, "node", "cartpole.mjs"))


def test_a_torch_policy_solves_cart_pole(embedded, python):
    assert re.search(r"solved after \d+ episodes", python(embedded, "cartpole.py"))


def test_cpp_places_eight_queens(embedded, tmp_path):
    output = run(embedded, "make", "--no-print-directory", "-C", "queens", f"BUILD={tmp_path}")
    queens = list(enumerate(line.index("Q") for line in output.splitlines()[-8:]))
    for lines in ({c for _, c in queens}, {c + r for r, c in queens}, {c - r for r, c in queens}):
        assert len(lines) == 8


@pytest.mark.parametrize(("script", "models"), [("vae.py", 3), ("vae_two_layers.py", 1)])
def test_the_vaes_learn(embedded, python, tmp_path, script, models):
    plot = tmp_path / "vae.png"
    options = ["--plot", plot] if script == "vae.py" else []
    output = python(embedded, script, "--steps", 30, *options)
    bounds = re.findall(r"ELBO from (\S+) to (\S+)", output)
    assert [float(last) > float(first) + 5 for first, last in bounds] == [True] * models
    assert plot.exists() == bool(options)


def test_the_curl_tour_visits_every_endpoint(embedded):
    _, *parts = re.split(r"^== (.*)\n", run(embedded, "./tour.sh"), flags=re.MULTILINE)
    calls = [re.sub(r"jobs/.*", "jobs/{id}", call) for call in parts[::2]]
    replies = dict(zip(calls, parts[1::2], strict=True))
    paths = embedded.http.get("/openapi.json").json()["paths"]
    assert set(replies) == {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    exact = [-0.208845, -0.061219, 0.270064]
    for call in ("POST /v1/estimate", "POST /v1/tell"):
        assert json.loads(replies[call])["gradient"] == pytest.approx(exact, abs=1e-6)
    assert json.loads(replies["GET /v1/jobs/{id}"])["status"] == "succeeded"
