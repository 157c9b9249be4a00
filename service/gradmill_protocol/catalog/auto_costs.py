"""What `auto` does for a request, and what that costs. Prices and the engine both read this.

The choice rests on the request alone, never on its rewards. Seconds are those of one CPU core, at
fixed rates, so that every machine chooses alike.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, structs

from gradmill_protocol.catalog.auto_priors import (
    LINEAR,
    Stages,
    choose_priors,
    most_factorisations,
    usual_factorisations,
)
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.plans import BLOCK_ELEMENTS

# What a `state` keeps: rows of each problem, and bytes in all. Older rows were drawn far from the
# present policy.
MOST_REMEMBERED_ROWS = 384
MOST_STATE_BYTES = 2**20
STATE_BYTES_PER_PROBLEM = 72

# Fewer rows cannot tell one regression from another.
_LEAST_ROWS = 8
_LEAST_STUDY_ROWS = 4
# A fit's time grows as the cube of its rows. Rows past these are scored, but not fitted.
_MOST_FITTED_ROWS = 2048
_LEAST_FITTED_ROWS = 16
# With this many rows for each outcome, more would hardly improve the fit.
_ROWS_PER_OUTCOME = 16
_PLENTY_OF_ROWS = 256
# A larger budget is spent on several replicates, which bounds the memory and time of one chunk.
_MOST_VALUES = 2**23
_MOST_SCORED_ROWS = 2**15
_MOST_ROWS = 2**20
_MOST_BEAM_ENTRIES = 2**22
_MOST_BEAM_SECONDS = 2.0
# What a whole request may spend on its race, and again on its surrogate.
_MOST_SECONDS = 30.0
# If fitting the rows in a `state` would take longer than this, only this many of them are used.
_PAST_SECONDS = 0.03
_USEFUL_PAST_ROWS = 256
# The past is compared and factorised in one triangle, which takes this share of the time.
_SHARE_OF_A_SQUARE = 0.6
# If two draws are the same outcome less often than this, a race ends without a beam search.
_RARE_REPEAT = 0.15
_LOGITS_AT_ONCE = 2**16
# In float32, a smaller chance of leaving the mode is rounding.
_FEW_CHANGES = 1e-3


class Recipe(Struct, frozen=True):
    """It is stored with an ask, so a new field needs a default."""

    draws: Literal["race", "tilted", "plain"]
    """`plain` is for subsets and mixed problems: see `compound_costs`."""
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


class AutoCost(NamedTuple):
    draw_seconds: float
    fit_seconds: float
    """Both for the whole request, beyond what plain draws cost."""
    chunk_bytes: int


class _Outlook(NamedTuple):
    """What the logits say about the rows to come, for the most peaked problem."""

    chance_of_a_repeat: float
    """That two draws are the same outcome."""
    effects: float


def choose_recipe(estimate: Estimate) -> Recipe | None:
    """For categorical or Bernoulli variables. None where RLOO is as good."""
    if not _has_room(estimate):
        return None
    return _recipe(estimate, _outlook(estimate.policy, estimate.samples, estimate.policy.problems))


def auto_cost(estimate: Estimate) -> AutoCost:
    """It looks at the first logits only, so that a large request is quick to price."""
    policy, layout = estimate.policy, estimate.policy.layout
    if not (layout.family.is_choice and _has_room(estimate)):
        return AutoCost(0.0, 0.0, 0)
    outlook = _Outlook(1.0, 0.0)
    if first := _LOGITS_AT_ONCE // layout.parameters:
        outlook = _outlook(policy, estimate.samples, min(first, policy.problems))
    if (recipe := _recipe(estimate, outlook)) is None:
        return AutoCost(0.0, 0.0, 0)
    rows, repeats = estimate.samples // recipe.replicates, policy.problems * recipe.replicates
    chunks = math.ceil(repeats * chunk_elements(recipe, layout, rows) / BLOCK_ELEMENTS)
    draws = repeats * _draw_seconds(recipe.draws, layout, rows, outlook) + 3e-4 * chunks
    if recipe.draws == "race" and outlook.chance_of_a_repeat > _RARE_REPEAT:
        draws += 1.5e-4 * layout.variables * chunks
    together = min(repeats, max(1, BLOCK_ELEMENTS // chunk_elements(recipe, layout, rows)))
    calls = (
        1e-3
        + 4e-4 * usual_factorisations(recipe.priors(layout, rows))
        + 3e-3 * bool(recipe.past_rows)
    )
    fits = repeats * _fit_seconds(recipe, layout, rows) + calls * min(chunks, repeats)
    return AutoCost(draws, fits, _bytes(recipe, layout, rows, together))


def longest_race_seconds(estimate: Estimate) -> float | None:
    """Of racing all its rows at once, whatever the logits. None where that is too much."""
    layout, problems, rows = estimate.policy.layout, estimate.policy.problems, estimate.samples
    outlook, values = _Outlook(1.0, 0.0), rows * layout.variables
    if not (_has_room(estimate) and values <= _MOST_VALUES and _race_pays(estimate, rows, outlook)):
        return None
    chunks = min(problems, math.ceil(2 * problems * values / BLOCK_ELEMENTS))
    return (
        problems * _draw_seconds("race", layout, rows, outlook) + 3e-4 * layout.variables * chunks
    )


def study_cost(layout: Layout, past_rows: int) -> AutoCost:
    """Of fitting a prior to a study's rows, and of the gradient from those alone."""
    tuning = 6 * _past_seconds(layout, min(past_rows, MOST_REMEMBERED_ROWS), 0)
    seconds = 5e-3 + tuning + _past_seconds(layout, past_rows, 0)
    return AutoCost(0.0, seconds, 60 * past_rows**2 + 64 * past_rows * layout.variables)


def chunk_elements(recipe: Recipe, layout: Layout, rows: int) -> int:
    """One replicate's size, in the units by which problems are gathered into chunks."""
    elements = rows * (layout.variables + 8) + _fixed_entries(recipe, layout, rows) // 16
    # A past takes many calls, so it pays to share them among more problems than suit the cache.
    elements += recipe.past_rows * layout.variables // 8 + _past_entries(recipe, rows) // 32
    if recipe.draws == "race" and layout.variables > 1:
        elements += rows * layout.categories
    return elements


def state_bytes_per_row(layout: Layout) -> int:
    """The packed sample, and its reward."""
    return -(-layout.variables * (layout.categories - 1).bit_length() // 8) + 8


def rows_that_state_holds(layout: Layout, problems: int) -> int:
    room = MOST_STATE_BYTES // problems - STATE_BYTES_PER_PROBLEM
    return min(MOST_REMEMBERED_ROWS, room // state_bytes_per_row(layout))


def _has_room(estimate: Estimate) -> bool:
    layout = estimate.policy.layout
    fitting = _MOST_VALUES // (2 * layout.variables)
    return min(estimate.samples, fitting) >= _LEAST_ROWS and layout.categories > 1


def _recipe(estimate: Estimate, outlook: _Outlook) -> Recipe | None:
    layout, problems, samples = estimate.policy.layout, estimate.policy.problems, estimate.samples
    most_rows = min(_MOST_VALUES // layout.variables, _MOST_ROWS)
    draws: Literal["race", "tilted"] = "tilted"
    if _race_pays(estimate, min(samples, most_rows), outlook):
        draws = "race"
    elif layout.variables > 1:
        most_rows = min(most_rows, _MOST_SCORED_ROWS)
    replicates = -(-samples // most_rows)
    past_rows = _past_rows(estimate) if replicates == 1 else 0
    from_study = bool(past_rows and estimate.study)
    if layout.variables == 1 and not past_rows:
        if not estimate.reward.deterministic:
            return Recipe(draws, "features", 0, most_rows, 0.0, replicates)
        # Distinct values of a lone variable say nothing about one another.
        return Recipe(draws, "constant", 0, most_rows, 0.0, replicates) if draws == "race" else None

    outcomes = layout.categories ** min(layout.variables, 16)
    # Each of several replicates has at least half of `most_rows`, so none is fitted worse than one.
    fitted = min(_MOST_FITTED_ROWS, most_rows // 2, samples)
    fitted = min(fitted, max(_ROWS_PER_OUTCOME * outcomes, _PLENTY_OF_ROWS))
    recipe = Recipe(draws, "kernel", past_rows, fitted, outlook.effects, replicates, from_study)
    allowed = _MOST_SECONDS / (problems * replicates)
    while (
        recipe.fitted_rows > _LEAST_FITTED_ROWS
        and _fit_seconds(recipe, layout, samples // replicates) > allowed
    ):
        recipe = structs.replace(recipe, fitted_rows=recipe.fitted_rows * 15 // 16)
    return recipe


def _race_pays(estimate: Estimate, rows: int, outlook: _Outlook) -> bool:
    """Its random cutoff adds a share 1 / rows of variance; it saves the share that would repeat."""
    layout = estimate.policy.layout
    whole = estimate.policy.problems * estimate.samples / rows
    return (
        estimate.reward.deterministic
        # With `precision`, these are only the first of the rows.
        and (outlook.chance_of_a_repeat * rows > 1 / rows or estimate.precision is not None)
        and (layout.variables == 1 or rows * layout.categories <= _MOST_BEAM_ENTRIES)
        and _beam_seconds(layout, rows) + 1.5e-4 * layout.variables <= _MOST_BEAM_SECONDS
        and whole * _draw_seconds("race", layout, rows, outlook) <= _MOST_SECONDS
    )


def _past_rows(estimate: Estimate) -> int:
    if estimate.study is not None:
        return estimate.study.past_rows if estimate.study.past_rows >= _LEAST_STUDY_ROWS else 0
    layout, problems = estimate.policy.layout, estimate.policy.problems
    if estimate.state is None or (estimate.batched and estimate.problem_ids is None):
        return 0
    rows = min(rows_that_state_holds(layout, problems), _MOST_VALUES // (2 * layout.variables))
    if problems * _past_seconds(layout, rows, 0) > _PAST_SECONDS:
        rows = min(rows, _USEFUL_PAST_ROWS)
    return rows if rows >= _LEAST_ROWS else 0


def _draw_seconds(draws: str, layout: Layout, rows: int, outlook: _Outlook) -> float:
    plain = rows * (1e-7 + layout.variables * (5e-10 if layout.family.is_bit else 8e-9))
    tables = 1e-8 * layout.parameters
    if draws == "tilted":
        return plain + tables
    needs_beam = outlook.chance_of_a_repeat > _RARE_REPEAT
    return 6 * plain + tables + needs_beam * _beam_seconds(layout, rows)


def _beam_seconds(layout: Layout, rows: int) -> float:
    return 5e-8 * layout.categories * (1 + (layout.variables - 1) * rows)


def _fit_seconds(recipe: Recipe, layout: Layout, rows: int) -> float:
    priors, fitted = recipe.priors(layout, rows), min(rows, recipe.fitted_rows)
    per_value = 1.5e-9 if layout.family.is_bit else 3e-8
    seconds = rows * (3e-7 + layout.variables * per_value) + 3e-8 * layout.parameters
    seconds += (rows - fitted) * (fitted + recipe.past_rows) * (8e-9 + _comparison_seconds(layout))
    if recipe.past_rows:
        seconds += _past_seconds(layout, recipe.past_rows, fitted)
    if layout.variables == 1:
        return seconds + 1e-7 * rows * sum(map(len, priors))
    factorisations = usual_factorisations(priors)
    return (
        seconds + fitted**2 * _comparison_seconds(layout) + factorisations * _solve_seconds(fitted)
    )


def _past_seconds(layout: Layout, past_rows: int, fitted: int) -> float:
    rows = past_rows + fitted
    return _SHARE_OF_A_SQUARE * (_solve_seconds(rows) + rows**2 * _comparison_seconds(layout))


def _comparison_seconds(layout: Layout) -> float:
    """For one pair of rows."""
    return 2e-9 + layout.variables * (5e-11 if layout.family.is_bit else 1.5e-10)


def _solve_seconds(rows: int) -> float:
    """One kernel in float32: its entries, its factor and its products."""
    return 2e-6 + 7e-9 * rows**2 + 1.5e-11 * rows**3


def _fixed_entries(recipe: Recipe, layout: Layout, rows: int) -> int:
    """Of float32, in the square matrices that the fixed priors hold at once."""
    matrices = 2 + 2 * usual_factorisations(recipe.priors(layout, rows))
    return min(rows, recipe.fitted_rows) ** 2 * matrices * (layout.variables > 1)


def _past_entries(recipe: Recipe, rows: int) -> int:
    """The same for the past, whose matrices are held as little more than triangles."""
    return 3 * (recipe.past_rows + min(rows, recipe.fitted_rows)) ** 2 * bool(recipe.past_rows)


def _bytes(recipe: Recipe, layout: Layout, rows: int, problems: int) -> int:
    """For a chunk of so many `problems`. Where there are several, the chunk's own size bounds
    their new rows, but not their matrices or their past."""
    row = layout.variables * (40 if layout.family.is_bit else 64)
    beam = 64 * rows * layout.categories * (recipe.draws == "race" and layout.variables > 1)
    # A reward that no prior suits may call for all of them.
    stages = recipe.priors(layout, rows)
    spare = (most_factorisations(stages) - usual_factorisations(stages)) * (layout.variables > 1)
    entries = _fixed_entries(recipe, layout, rows) + _past_entries(recipe, rows)
    entries += spare * min(rows, recipe.fitted_rows) ** 2
    return problems * (4 * entries + recipe.past_rows * row) + rows * (row + 400) + beam


def _outlook(policy: Policy, rows: int, problems: int) -> _Outlook:
    """Of the first `problems`. A request is priced several times, so its policy keeps this."""
    kept: dict[tuple[int, int], _Outlook] = vars(policy).setdefault("_outlooks", {})
    if (rows, problems) not in kept:
        kept[rows, problems] = _look_ahead(policy, rows, problems)
    return kept[rows, problems]


@np.errstate(over="ignore", under="ignore")
def _look_ahead(policy: Policy, rows: int, problems: int) -> _Outlook:
    layout, logits = policy.layout, policy.logits[:problems]
    problems_at_once = max(1, _LOGITS_AT_ONCE // layout.parameters)
    variables_at_once = max(1, _LOGITS_AT_ONCE * layout.variables // layout.parameters)
    repeat, effects = 0.0, math.inf
    for first in range(0, problems, problems_at_once):
        block = logits[first : first + problems_at_once]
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
    return _Outlook(repeat, round(min(effects, layout.variables * (layout.categories - 1)), 1))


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
