"""Everything that runs on the pretend GPU, in one process. It writes its findings as JSON."""

import json
import math
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import torch

import gradmill
from gradmill_cli.serve import serve
from gradmill_engine import Devices, estimate_from_function, estimate_from_tables, warm_up
from gradmill_engine.estimation import pieces, schedule
from gradmill_protocol.validation import read_ask
from testbed.wire import on_the_wire
from tests.engine.conformance.pairs import budget, every_pair
from tests.engine.conformance.problems import TableProblem
from tests.engine.gpu import fits, pretend, routes
from tests.engine.gpu.pretend import COUNTS, CPU, GPU
from tests.support.engine import LIMITS, as_answer, validated

# Text that holds floats, ids, times, and figures that divide by what may be rounding error.
_UNSTABLE = {"state", "id", "expires_at", "expires_in_s", "seconds", "snr"}

COUNT_LAWS = {
    "poisson": (math.log(5000), {}),
    "binomial": (-0.5, {"total_count": 10**6}),
    "negative_binomial": (7.0, {"total_count": 3.5}),
    "geometric": (-7.0, {}),
}


def finding(compute):
    """The kernels and waits of `compute(GPU)`, or how it failed or differed from `compute(CPU)`."""
    try:
        expected = compute(CPU)
        COUNTS.clear()
        with pretend.on_this_thread():
            found = compute(GPU)
        assert_alike(found, expected)
    except Exception:
        return {"error": traceback.format_exc()}
    return dict(COUNTS)


def assert_alike(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - _UNSTABLE:
            assert_alike(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif np.asarray(expected).dtype.kind == "f":
        # `auto` fits in float32.
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_equal(found, expected)


def by_function(request, answer, device):
    estimate = read_ask(on_the_wire(request), LIMITS).estimate
    return estimate_from_function(estimate, device, lambda question: as_answer(answer(question)))


def by_table(request, device):
    return estimate_from_tables([validated(request)], device)[0]


def estimator_cases():
    for pair in every_pair.args[1]:
        name, problem = pair.values
        fields = {"estimator": name, "samples": budget(name, problem, 24, 3), "seed": 0}
        # `ragged` takes each estimator through the same steps as the other categorical problems.
        if name == "auto" or problem.name == "ragged" or not isinstance(problem, TableProblem):
            yield pair.id, partial(by_function, problem.with_function(2, **fields), problem.answer)
        elif problem.name == "bits":
            yield pair.id, partial(by_table, problem.with_table(2, state="new", **fields))


def growing_cases():
    """Each at two sizes, of which the larger has many blocks of noise in its one chunk."""
    for name in ("rloo", "disarm", "exact"):
        for label, problems in (("small", 2), ("large", 300)):
            logits = np.zeros((problems, 40, 3))
            request = {"logits": logits, "reward": {"table": logits + np.arange(3)}, "seed": 0}
            request |= {"batched": True, "estimator": name, "samples": 100}
            yield f"{name}, {label}", partial(by_table, request)
    for label, problems in (("small", 16), ("large", 40)):
        yield f"auto, {label}", partial(fits.by_ask_and_tell, fits.estimate_for(problems))


def placement_cases():
    """Left to itself, as in a worker, an estimation decides what is worth sending."""
    fit = partial(fits.by_callback, fits.estimate_for(16))
    # Two blocks, in a quarter of the memory that the schedule would ask to be free for them.
    allowed = 2 * schedule.BLOCK_ELEMENTS * 128
    yield "room for the fit", partial(fits.with_memory, allowed, fit)
    yield "a full GPU", partial(fits.with_memory, allowed // 16, fit)
    few_rows = fits.estimate_for(4, samples=80, precision=1e-9)
    yield "small rounds", partial(fits.by_callback, few_rows)
    for size, problems in (("small", 1), ("large", 128)):
        seeded = fits.estimate_for(problems, reward={"seeded": True})
        yield f"seeded, {size}", partial(fits.by_callback, seeded)
    yield "rloo", partial(fits.by_callback, fits.estimate_for(200, estimator="rloo"))


def counts_drawn(name, device):
    (logit, options), drawn = COUNT_LAWS[name], []
    request = {"logits": [logit], "distribution": {"name": name, **options}, "estimator": "rloo"}
    request |= {"samples": 20_000, "seed": 0}
    by_function(
        request, lambda question: drawn.append(question.samples) or question.weights, device
    )
    return drawn[0][:, 0].tolist()


def mistakes():
    yield "mixed devices", lambda device: torch.ones(2, device=device) + torch.ones(2)
    yield "numpy", lambda device: torch.ones(2, device=device).numpy()
    yield "a draw on the device", lambda device: torch.poisson(torch.zeros(2, device=device))


def through_the_server(port):
    """The server has this thread, and a client on another chooses each call's device."""
    url, findings, chosen = f"http://127.0.0.1:{port}", {}, [CPU]

    def on(call, client, device):
        chosen[0] = device
        return call(client)

    def choose(devices, price):
        COUNTS["runs"] += 1
        return chosen[0]

    def call_all():
        try:
            transport = httpx.HTTPTransport(retries=8)
            httpx.Client(transport=transport).get(f"{url}/health/live", timeout=60)
            with gradmill.Client(url, api_key="") as client:
                for name, call in routes.calls_for(url):
                    findings[name] = finding(partial(on, call, client))
        finally:
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=call_all, daemon=True).start()
    whatever_its_size = patch.object(pieces, "LEAST_ELEMENTS", 0)
    with patch.object(Devices, "choose", choose), whatever_its_size, pretend.on_every_new_thread():
        serve("127.0.0.1", port)
    return findings


def main():
    with pretend.installed():
        cases = {
            "estimators": [*estimator_cases(), ("warm-up", warm_up)],
            "sizes": growing_cases(),
            "placement": placement_cases(),
            "mistakes": mistakes(),
        }
        findings = {kind: {n: finding(case) for n, case in each} for kind, each in cases.items()}
        with pretend.on_this_thread():
            findings["counts"] = {name: counts_drawn(name, GPU) for name in COUNT_LAWS}
            findings["routes"] = through_the_server(int(sys.argv[1]))
    Path(sys.argv[2]).write_text(json.dumps(findings))


if __name__ == "__main__":
    main()
