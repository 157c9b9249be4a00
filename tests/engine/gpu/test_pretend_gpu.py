"""Every estimator and route on a pretend GPU: the CPU's answer, with few waits for the device."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

from gradmill_protocol.catalog.estimators import CATALOG
from testbed.processes import environment, free_port

# For one small request. Most take under 15; `auto`'s fit, and training a `state`, take the rest.
MOST_WAITS = 64


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    # A file, since one large write to a pipe can be cut short.
    report = tmp_path_factory.mktemp("gpu") / "findings.json"
    command = [sys.executable, "-m", "tests.engine.gpu.session", str(free_port()), report]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment(), capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return json.loads(report.read_text())


def assert_all_ran(cases):
    errors = [f"{name}: {case['error']}" for name, case in cases.items() if "error" in case]
    assert not errors, "\n".join(errors)
    # Rollouts without logits never leave the host, and nor does an ask.
    idle = [name for name, case in cases.items() if not case.get("kernels")]
    assert all(name.startswith(("/v1/rollouts", "/v1/ask")) for name in idle), idle


def test_every_estimator_gives_the_cpus_answer_with_few_waits(findings):
    cases = findings["estimators"]
    assert_all_ran(cases)
    assert {name.partition("-")[0] for name in cases} >= CATALOG.keys()
    assert not {name: case for name, case in cases.items() if case["waits"] > MOST_WAITS}


def test_every_route_gives_the_cpus_answer_with_few_waits(findings):
    cases = findings["routes"]
    assert_all_ran(cases)
    assert {"/v1/estimate", "/v1/ask", "/v1/rollouts", "/v1/ppo", "/v1/compare"} <= {
        name.partition(":")[0] for name in cases
    }
    allowed = {name: MOST_WAITS * case["runs"] for name, case in cases.items()}
    # The minibatch's share of the error takes a further estimate for each of its three examples.
    allowed |= {name: 4 * MOST_WAITS for name in cases if name.startswith("minibatch")}
    assert not {name: case for name, case in cases.items() if case.get("waits", 0) > allowed[name]}


@pytest.mark.parametrize("name", ["auto", "rloo", "disarm", "exact"])
def test_a_larger_batch_waits_no_more_often(findings, name):
    assert_all_ran(findings["sizes"])
    small, large = (findings["sizes"][f"{name}, {size}"]["waits"] for size in ("small", "large"))
    assert large <= small


@pytest.mark.parametrize("route", ["ask and tell", "callback"])
def test_a_large_fit_reaches_the_gpu_in_few_launches(findings, route):
    """The smaller batch has two blocks, and the larger four."""
    small, large = (findings["routes"][f"auto by {route}, {size}"] for size in ("small", "large"))
    assert 0 < large["kernels"] <= small["kernels"] <= 1000
    assert large["waits"] <= small["waits"] <= 32


def test_a_large_seeded_fit_goes_to_the_gpu(findings):
    assert_all_ran({"seeded": findings["placement"]["seeded, large"]})


def test_the_cpu_takes_over_when_the_gpu_fills_up(findings):
    roomy, full = (findings["placement"][name] for name in ("room for the fit", "a full GPU"))
    assert_all_ran({"roomy": roomy, "full": full})
    assert (roomy.get("full"), full["full"]) == (None, 1)


@pytest.mark.parametrize("name", ["small rounds", "seeded, small", "rloo"])
def test_little_work_for_each_launch_stays_on_the_cpu(findings, name):
    assert not findings["placement"][name].keys() & {"error", "kernels"}


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("poisson", stats.poisson(5000)),
        ("binomial", stats.binom(10**6, special.expit(-0.5))),
        ("negative_binomial", stats.nbinom(3.5, special.expit(-7))),
        ("geometric", stats.geom(special.expit(-7), loc=-1)),
    ],
)
def test_large_counts_are_drawn_exactly(findings, name, law):
    edges = law.ppf(np.linspace(0, 1, 41)[1:-1])
    found = np.bincount(np.searchsorted(edges, findings["counts"][name]), minlength=40)
    expected = found.sum() * np.diff([0, *law.cdf(edges), 1])
    assert found.sum() == 20_000 and stats.chisquare(found, expected).pvalue > 1e-6


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("mixed devices", "same device"),
        ("numpy", "can't convert"),
        ("a draw on the device", "drew on the device"),
    ],
)
def test_the_pretend_gpu_catches_mistakes(findings, mistake, words):
    assert words in findings["mistakes"][mistake]["error"]
