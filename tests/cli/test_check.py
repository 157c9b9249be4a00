"""`gradmill check`."""

import os
import re
from functools import partial

import pytest

from gradmill_cli import check
from gradmill_cli.check import PROBLEMS
from gradmill_cli.main import main
from gradmill_engine.distributions import counts
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.work.layout import DISTRIBUTIONS


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    first_work = next(check._timed_work())
    monkeypatch.setattr(check, "_timed_work", lambda: [first_work])


def test_it_passes_here_and_times_the_device(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+) +ok$", output, re.MULTILINE) == list(CATALOG)
    assert re.search(r"^rloo, logits .* \d+\.\d$", output, re.MULTILINE)
    assert {problem.name for problem in PROBLEMS} == set(DISTRIBUTIONS)


def test_it_fails_on_a_sampler_that_is_slightly_off(monkeypatch, capsys):
    def too_wide(sample, self, noise, rows=1):
        return (self.mean[:, None] + 1.1 * (sample(self, noise, rows) - self.mean[:, None])).round()

    sample = partial(too_wide, counts.Poisson.sample)
    monkeypatch.setattr(counts.Poisson, "sample", lambda *given: sample(*given))
    monkeypatch.setattr(check, "CATALOG", {"rloo": CATALOG["rloo"]})
    assert main(["check", "--device", "cpu"]) == 1
    assert re.search(r"large counts +poisson: \d+ standard errors", capsys.readouterr().out)


def test_an_absent_device_is_named(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert "cuda:99" in capsys.readouterr().err


def test_torch_is_told_not_to_compile_kernels():
    os.environ.pop("TORCH_DISABLE_NATIVE_JIT", None)
    main(["check", "--device", "nonsense"])
    assert os.environ["TORCH_DISABLE_NATIVE_JIT"] == "1"
