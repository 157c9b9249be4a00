"""The page on estimators follows the catalog, and the examples in their docstrings run."""

import doctest
import inspect
from functools import partial
from types import SimpleNamespace

import pytest

from gradmill import Client, RunState
from gradmill_engine import estimators
from gradmill_protocol.catalog.estimators import CATALOG
from tests.engine.estimators.catalog_table import PAGE, current_page


def docstring_of(name):
    """That of its `tell` in a family's module, or that of a module of its own."""
    modules = dict(inspect.getmembers(estimators, inspect.ismodule))
    tells = (vars(module).get(f"tell_{name}") for module in modules.values())
    return inspect.getdoc(next(filter(None, tells), None) or modules[name])


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == current_page(), (
        "run python -m tests.engine.estimators.catalog_table"
    )


@pytest.mark.parametrize("name", [name for name in CATALOG if name != "auto"])
def test_a_docstring_is_complete_and_its_example_runs(name, embedded):
    text = docstring_of(name)
    assert all(f"\n{heading}: " in text for heading in ("Bias", "Cost", "Shapes"))
    with Client(embedded.url) as client:
        seeded = SimpleNamespace(estimate=partial(client.estimate, seed=0))
        names = {"client": seeded, "RunState": RunState}
        example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
        results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed
