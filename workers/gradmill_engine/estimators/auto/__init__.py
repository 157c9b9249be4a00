"""`auto`: the least error for each reward evaluation, without bias."""

from dataclasses import replace

from gradmill_engine.estimators import exact, rloo
from gradmill_engine.estimators.auto.estimator import build_estimator
from gradmill_engine.estimators.auto.recipe import choose_recipe
from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.work.estimates import Estimate, Tables
from gradmill_protocol.work.layout import CHOICES

_EXACT = replace(exact.ESTIMATOR, reported_as="exact", label="exact")
_RLOO = replace(rloo.ESTIMATOR, reported_as="rloo", label="rloo")


def choose(estimate: Estimate) -> Estimator:
    if isinstance(estimate.reward, Tables):
        return _EXACT
    distribution = estimate.policy.layout.distribution
    if distribution in CATALOG["exact"].distributions and exact.covers_support(estimate):
        return _EXACT
    recipe = choose_recipe(estimate) if distribution in CHOICES else None
    return _RLOO if recipe is None else build_estimator(recipe)
