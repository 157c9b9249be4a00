"""`auto`: the least error for each reward evaluation, without bias."""

from dataclasses import replace
from functools import lru_cache, partial

import msgspec

from gradmill_engine.estimators import exact, rloo
from gradmill_engine.estimators.auto import pooling
from gradmill_engine.estimators.auto.compound import build_compound
from gradmill_engine.estimators.auto.estimator import build_estimator
from gradmill_engine.interface import Estimator, Pooling
from gradmill_protocol.catalog.auto_costs import Recipe, choose_recipe
from gradmill_protocol.catalog.compound_costs import choose_compound_recipe
from gradmill_protocol.work import plans
from gradmill_protocol.work.estimates import Estimate, Tables

_EXACT = replace(exact.ESTIMATOR, reported_as="exact", label="exact", recipe={"method": "exact"})
_RLOO = replace(rloo.ESTIMATOR, reported_as="rloo", label="rloo", recipe={"method": "rloo"})


def choose(estimate: Estimate) -> Estimator:
    if isinstance(estimate.reward, Tables):
        return _EXACT
    if exact.covers_support(estimate):
        return _EXACT
    if not estimate.policy.layout.family.is_choice:
        recipe = choose_compound_recipe(estimate)
        return _RLOO if recipe is None else build_compound(recipe)
    recipe = choose_recipe(estimate)
    return _RLOO if recipe is None else _with_surrogate(recipe)


def follow(stored: plans.Recipe) -> Estimator:
    """The estimator that an earlier `choose` returned."""
    if stored["method"] == "surrogate":
        return _with_surrogate(msgspec.convert(stored, Recipe))
    if stored["method"] == "compound":
        return build_compound(msgspec.convert(stored, Recipe))
    return _EXACT if stored["method"] == "exact" else _RLOO


@lru_cache
def _with_surrogate(recipe: Recipe) -> Estimator:
    stored = {"method": "surrogate", **msgspec.to_builtins(recipe)}
    pooled = Pooling(
        extend=partial(pooling.extend, recipe),
        subset=partial(pooling.subset, recipe),
        refit=partial(_refit, recipe),
        independent=recipe.draws == "tilted",
        least_rows=pooling.LEAST_ROWS,
        anchors=pooling.on_the_mode if recipe.draws == "tilted" else None,
    )
    return replace(build_estimator(recipe), recipe=stored, pooling=pooled)


def _refit(recipe: Recipe, estimate: Estimate) -> Estimator:
    """The surrogate that suits this many rows, for draws that go on as they began."""
    suited = choose_recipe(estimate) or recipe
    return _with_surrogate(msgspec.structs.replace(suited, draws=recipe.draws, replicates=1))
