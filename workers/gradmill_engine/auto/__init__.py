"""`auto`: the least error for each reward evaluation, without bias."""

from dataclasses import replace

from gradmill_engine.auto.estimator import build_method
from gradmill_engine.auto.recipe import choose_recipe
from gradmill_engine.estimators import exact, rloo
from gradmill_engine.method import Method
from gradmill_protocol.catalog import CATALOG
from gradmill_protocol.layout import CHOICES
from gradmill_protocol.work import Estimate, Tables

_EXACT = replace(exact.METHOD, reported_as="exact", label="exact")
_RLOO = replace(rloo.METHOD, reported_as="rloo", label="rloo")


def choose(estimate: Estimate) -> Method:
    if isinstance(estimate.reward, Tables):
        return _EXACT
    distribution = estimate.policy.layout.distribution
    if distribution in CATALOG["exact"].distributions and exact.covers_support(estimate):
        return _EXACT
    recipe = choose_recipe(estimate) if distribution in CHOICES else None
    return _RLOO if recipe is None else build_method(recipe)
