import runpy
import sys
from functools import partial

import pytest

from tests.examples.running import EXAMPLES, run


@pytest.fixture
def python(monkeypatch, capsys):
    """Runs a script as `python` does, but in this process: torch takes seconds to import."""

    def run_script(server, script, *arguments):
        monkeypatch.setenv("GRADMILL_URL", server.url)
        monkeypatch.setenv("GRADMILL_API_KEY", server.key or "")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture(scope="module")
def make(embedded, tmp_path_factory):
    """Runs a target of clients/generated. A module's tests share what it has built."""
    options = [f"BUILD={tmp_path_factory.mktemp('clients')}", f"PYTHON={sys.executable}"]
    return partial(run, embedded, "make", "--no-print-directory", "-C", "../generated", *options)
