"""How `auto` draws its rows and what it fits to them. The choice never rests on the rewards."""

import math
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine.estimators import corrected_reinmax
from gradmill_engine.surrogates.priors import LINEAR, Stages, choose_priors, usual_factorisations
from gradmill_protocol.catalog import auto_costs
from gradmill_protocol.catalog.auto_costs import FitSize
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.plans import BLOCK_ELEMENTS, Plan

_LOGITS_AT_ONCE = 2**16
# In float32, a smaller chance of leaving the mode is rounding.
_FEW_CHANGES = 1e-3
# By the rows of a replicate: how many replicates must share their gains. With fewer, misleading
# gradients could cost over 2.5 times RLOO's error.
_LEAST_REPLICATES = {2: 64, 3: 8}
_LEAST_LARGER_REPLICATES = 4
# A race sums most of the mass exactly once two draws are the same outcome this often, or a draw
# would be repeated this many times.
_LIKELY_REPEAT, _MANY_REPEATS = 0.5, 32
# Under noise, flips tie with the surrogate up to this budget, and lose to it beyond.
_MOST_NOISY_SAMPLES = 16


class Recipe(Struct, frozen=True):
    """It is stored with an ask, so a new field needs a default."""

    draws: Literal["race", "tilted", "plain"]
    """`plain` is for subsets and mixed problems."""
    surrogate: Literal["constant", "kernel", "features", "linear"]
    """`features` is a mean for each category of one variable; `linear`, a value for each item."""
    past_rows: int = 0
    """The most earlier rows that the surrogate may use."""
    fitted_rows: int = 1024
    """The most of this request's rows, in one replicate."""
    effects: float = 0.0
    """As in `choose_priors`."""
    replicates: int = 1
    from_study: bool = False
    """The past is a study's rows, not a `state`'s."""

    @property
    def remembers(self) -> bool:
        """Whether it keeps rows in a `state`."""
        return bool(self.past_rows) and not self.from_study

    @property
    def label(self) -> str:
        past = "+study" if self.from_study else "+history"
        return f"{self.draws}+{self.surrogate}" + (past if self.past_rows else "")

    def priors(self, layout: Layout, rows: int) -> Stages:
        if self.surrogate == "constant":
            return ()
        if self.surrogate == "linear":
            return LINEAR
        fitted = min(rows, self.fitted_rows)
        return choose_priors(fitted, layout.variables, layout.categories, self.effects)

    def size(self, layout: Layout, samples: int) -> FitSize:
        rows = samples // self.replicates
        factorisations = usual_factorisations(self.priors(layout, rows))
        return FitSize(layout, rows, min(rows, self.fitted_rows), self.past_rows, factorisations)

    def plan(self, rows: int, elements: int, working_size: int) -> Plan:
        if self.replicates == 1:
            return Plan(1, rows, elements, divisible=False)
        # Each replicate has a surrogate of its own, so it must fill a chunk.
        return Plan(self.replicates, rows, max(elements, BLOCK_ELEMENTS, working_size))


def choose_recipe(estimate: Estimate) -> Recipe | None:
    """None where a surrogate would not help."""
    policy, samples = estimate.policy, estimate.samples
    layout, family = auto_costs.fitted_layout(policy.layout), policy.layout.family
    recipe = None
    if layout is not None and auto_costs.has_room(layout, samples):
        recipe = _for_choices(estimate, layout)
    if family.is_choice:
        return recipe
    if layout is not None and family.is_subset and estimate.reward.deterministic:
        if recipe is None:
            return Recipe("plain", "constant")
        race = samples * layout.variables <= auto_costs.MOST_VALUES
        race = race and auto_costs.can_race(layout, policy.problems, samples, beam=True)
        return replace(recipe, draws="race" if race else "plain", surrogate="linear", replicates=1)
    if recipe is None:
        return None
    values = samples * policy.layout.row_size
    replicates = max(recipe.replicates, -(-values // auto_costs.MOST_VALUES))
    if samples // replicates < auto_costs.LEAST_ROWS:
        return None
    surrogate = "linear" if family.is_subset else recipe.surrogate
    return replace(recipe, draws="plain", surrogate=surrogate, replicates=replicates)


def _for_choices(estimate: Estimate, layout: Layout) -> Recipe | None:
    """The surrogate sees `layout`. To it, the rest of a subset or a mixed problem is noise."""
    policy, samples = estimate.policy, estimate.samples
    whole = policy.layout.family.is_choice
    deterministic = whole and estimate.reward.deterministic
    repeat, effects = _look_ahead(_fitted_policy(policy, layout), samples)
    rows = min(samples, auto_costs.most_rows(layout, race=True))
    # A race's random cutoff adds a share 1 / rows of variance, and it saves the share that would
    # repeat. With `precision`, these are only the first of the rows.
    race = (
        deterministic
        and (repeat * rows > 1 / rows or estimate.precision is not None)
        and auto_costs.can_race(layout, policy.problems, samples, repeat > auto_costs.RARE_REPEAT)
    )
    draws: Literal["race", "tilted"] = "race" if race else "tilted"
    replicates, fitted = auto_costs.split_budget(layout, samples, race)
    past_rows = auto_costs.past_rows_of(estimate) if whole and replicates == 1 else 0
    if layout.variables == 1 and not past_rows:
        recipe = Recipe(draws, "features", 0, auto_costs.most_rows(layout, race), 0.0, replicates)
        if not deterministic:
            return recipe
        # Distinct values of a lone variable say nothing about one another.
        return replace(recipe, surrogate="constant") if race else None

    from_study = bool(past_rows and estimate.study)
    recipe = Recipe(draws, "kernel", past_rows, fitted, effects, replicates, from_study)
    allowed = auto_costs.MOST_SECONDS / (policy.problems * replicates)
    while (
        recipe.fitted_rows > auto_costs.LEAST_FITTED_ROWS
        and recipe.size(layout, samples).seconds > allowed
    ):
        recipe = replace(recipe, fitted_rows=recipe.fitted_rows * 15 // 16)
    return recipe


def _fitted_policy(policy: Policy, layout: Layout) -> Policy:
    if policy.layout.distribution != "mixed":
        return Policy(layout, policy.logits, policy.temperature)
    parts = [policy.part(part) for part in policy.layout.parts if part.layout.family.is_choice]
    if layout.family.is_bit:
        return Policy(layout, np.hstack([part.logits for part in parts]), policy.temperature)
    joined = np.full((policy.problems, *layout.shape), -np.inf, policy.logits.dtype)
    stop = 0
    for part in parts:
        table = joined[:, stop : (stop := stop + part.layout.variables), : part.layout.categories]
        if part.layout.family.is_bit:
            table[..., 0], table[..., 1] = 0, part.logits
        else:
            table[...] = part.logits
    return Policy(layout, joined, policy.temperature)


@np.errstate(over="ignore", under="ignore")
def _look_ahead(policy: Policy, rows: int) -> tuple[float, float]:
    """For the most peaked problem: the chance that two draws are the same outcome, and the
    `effects` that so many rows will show."""
    layout = policy.layout
    problems_at_once = max(1, _LOGITS_AT_ONCE // layout.parameters)
    variables_at_once = max(1, _LOGITS_AT_ONCE * layout.variables // layout.parameters)
    repeat, effects = 0.0, math.inf
    for first in range(0, policy.problems, problems_at_once):
        block = policy.logits[first : first + problems_at_once]
        pieces = [
            block[:, v : v + variables_at_once]
            for v in range(0, layout.variables, variables_at_once)
        ]
        surveys = [_survey(piece, policy, rows, len(pieces)) for piece in pieces]
        agreement, changes, shown, changes_shown = np.sum(surveys, axis=0)
        repeat = max(repeat, math.exp(agreement.max()))
        # Where the effects that no row shows weigh much, no prior can help, and all count.
        share = (changes_shown + _FEW_CHANGES) / (changes + _FEW_CHANGES)
        effects = min(effects, float((shown / share**3).min()))
    return repeat, round(min(effects, layout.variables * (layout.categories - 1)), 1)


def _survey(logits: np.ndarray, policy: Policy, rows: int, pieces: int) -> np.ndarray:
    """[4, problems], summed over one of `pieces` of the variables: the log of the chance that two
    draws agree; the chance of leaving the mode; how many other categories the rows will show; and
    those categories' chance."""
    if policy.layout.family.is_bit:
        changes = 1 / (1 + np.exp(np.abs(logits) / policy.temperature))
        probs, agree, mode = changes[None], 1 - 2 * changes * (1 - changes), np.zeros_like(changes)
    else:
        # With the categories first, each sum over them is a few long additions.
        probs = np.moveaxis(logits, 2, 0)
        probs = np.ascontiguousarray(probs) if len(probs) < 64 else probs
        probs = np.exp((probs - probs.max(0)) / policy.temperature)
        mode = 1 / probs.sum(0)
        probs *= mode
        agree, changes = np.square(probs).sum(0), 1 - mode
    total = changes.sum(1)
    # Where few variables leave their mode, the draws are pushed off it, and show more.
    draws = rows / np.clip(total * pieces, _FEW_CHANGES, 1)[:, None]
    seen, mode_seen = np.minimum(draws * probs, 1), np.minimum(draws * mode, 1)
    shown, weighed = seen.sum(0) - mode_seen, (seen * probs).sum(0) - mode_seen * mode
    return np.array([np.log(agree).sum(1), total, shown.sum(1), weighed.sum(1)], dtype=np.float64)


def gradients_pay(estimate: Estimate) -> bool:
    """For a request that has a `gradient_estimator`. `make bench-gradients` has the figures."""
    policy, layout, samples = estimate.policy, estimate.policy.layout, estimate.samples
    if layout.family.is_real:
        return True
    plan, deterministic = corrected_reinmax.plan(estimate), estimate.reward.deterministic
    # A flip multiplies noise by the number of variables, and one draw has no RLOO to fall back on.
    if plan.rows == 2 and not deterministic:
        return False
    in_a_block = BLOCK_ELEMENTS // (plan.elements + layout.parameters)
    sharing = min(policy.problems * plan.replicates, in_a_block)
    least = _LEAST_REPLICATES.get(plan.rows, _LEAST_LARGER_REPLICATES)
    if sharing < least and estimate.state is None:
        return False
    if not auto_costs.has_room(layout, samples):
        return True
    # The surrogate catches up once it has a row for each pair of effects. With a surrogate for
    # each term, a row for each effect is enough.
    effects = layout.variables * (layout.categories - 1)
    enough = effects if estimate.reward.terms else effects**2 / 2
    enough = enough if deterministic else min(effects, _MOST_NOISY_SAMPLES)
    if layout.variables == 1 or samples > enough:
        return False
    repeat = np.median(auto_costs.chance_of_a_repeat(policy))
    return bool(repeat < min(_LIKELY_REPEAT, _MANY_REPEATS / samples))
