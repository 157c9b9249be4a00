"""The size limits of `auto`'s surrogate, and an upper bound on what it costs within them.

The engine chooses the method (`estimators/auto/recipes.py`), and keeps to the same limits and
rates. Seconds are those of one CPU core. They are fixed, so that every machine chooses alike.
"""

from typing import NamedTuple

import numpy as np

from gradmill_protocol.catalog.costs import point_elements
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.plans import BLOCK_ELEMENTS

# What a `state` keeps: rows of each problem, and bytes in all. Older rows were drawn far from the
# present policy.
MOST_REMEMBERED_ROWS = 384
MOST_STATE_BYTES = 2**20
STATE_BYTES_PER_PROBLEM = 72
# Fewer rows cannot tell one regression from another.
LEAST_ROWS = 8
_LEAST_STUDY_ROWS = 4
# A fit's time grows as the cube of its rows. Rows past these are scored, but not fitted.
_MOST_FITTED_ROWS = 2048
LEAST_FITTED_ROWS = 16
# With this many rows for each outcome, more would hardly improve the fit.
_ROWS_PER_OUTCOME = 16
_PLENTY_OF_ROWS = 256
# A larger budget is spent on several replicates, which bounds the memory and time of one chunk.
MOST_VALUES = 2**23
_MOST_SCORED_ROWS = 2**15
_MOST_ROWS = 2**20
# Past this many numbers, the gradients at an ask's points might not fit in a JSON tell.
_MOST_POINT_VALUES = 2**21
# What one problem may spend on a beam search; and a request on its race, and again on its fits.
_MOST_BEAM_ENTRIES = 2**22
_MOST_BEAM_SECONDS = 2.0
MOST_SECONDS = 30.0
# If fitting the rows in a `state` would take longer than this, only this many of them are used.
_MOST_PAST_SECONDS = 0.03
_USEFUL_PAST_ROWS = 256
# If two draws are the same outcome less often than this, a race ends without a beam search.
RARE_REPEAT = 0.15
_MOST_SCANNED_LOGITS = 2**18
# Bits beside a variable of many categories are padded to its size. Past this, none is fitted.
_MOST_PADDING = 16
_SMALL_TABLE = 2**12

# Fixed costs of a chunk: drawing, each variable of a beam search, fitting, and fitting a past.
_DRAW_SECONDS, _BEAM_STEP_SECONDS, _FIT_SECONDS, _PAST_SECONDS = 3e-4, 1.5e-4, 2.2e-3, 3e-3
_SECONDS_PER_DRAWN_ROW, _SECONDS_PER_SCORED_ROW = 1e-7, 3e-7
_SECONDS_PER_DRAWN_LOGIT, _SECONDS_PER_FITTED_LOGIT = 1e-8, 3e-8
_SECONDS_PER_BEAM_ENTRY = 5e-8
_SECONDS_PER_COMPARED_PAIR, _SECONDS_PER_PREDICTED_PAIR = 2e-9, 8e-9
# For each variable. These are indexed by `is_bit`.
_SECONDS_PER_DRAWN_VALUE = (8e-9, 5e-10)
_SECONDS_PER_SCORED_VALUE = (3e-8, 1.5e-9)
_SECONDS_PER_COMPARED_VALUE = (1.5e-10, 5e-11)
_BYTES_PER_VALUE = (64, 40)
_BYTES_PER_ROW, _BYTES_PER_BEAM_ENTRY = 400, 64
# One kernel in float32 takes these multiples of 1, rows² and rows³.
_SOLVE_SECONDS, _SECONDS_PER_KERNEL_ENTRY, _SECONDS_PER_CUBED_ROW = 2e-6, 7e-9, 1.5e-11
# One variable needs no kernel, only a few sums for each category.
_SECONDS_PER_GROUPED_ROW = 6e-7
_DRAWS_PER_RACED_ROW = 6
# The past is compared and factorised in one triangle, which takes this share of the time.
_SHARE_OF_A_SQUARE = 0.6


class Overhead(NamedTuple):
    """What a whole request costs besides its replicates' `Cost`, where a reward is sampled."""

    draw_seconds: float = 0.0
    fit_seconds: float = 0.0
    chunk_bytes: int = 0
    spare_bytes: int = 0
    """As in `Price`."""


class FitSize(NamedTuple):
    """Of one replicate of one problem."""

    layout: Layout
    rows: int
    fitted_rows: int
    past_rows: int
    factorisations: int
    """Counted in float32; one in float64 is two."""

    @property
    def seconds(self) -> float:
        layout, rows, fitted, past_rows, factorisations = self
        per_value = _SECONDS_PER_SCORED_VALUE[layout.family.is_bit]
        seconds = rows * (_SECONDS_PER_SCORED_ROW + layout.variables * per_value)
        seconds += _SECONDS_PER_FITTED_LOGIT * layout.parameters
        per_pair = _comparison_seconds(layout)
        seconds += (rows - fitted) * (fitted + past_rows) * (_SECONDS_PER_PREDICTED_PAIR + per_pair)
        if past_rows:
            seconds += _past_seconds(layout, past_rows + fitted)
        if layout.variables == 1:
            return seconds + _SECONDS_PER_GROUPED_ROW * rows
        return seconds + fitted**2 * per_pair + factorisations * _solve_seconds(fitted)

    @property
    def matrix_entries(self) -> tuple[int, int]:
        """Of float32, held at once by the fixed priors and by the past."""
        matrices = (2 + 2 * self.factorisations) * (self.layout.variables > 1)
        past = 3 * (self.past_rows + self.fitted_rows) ** 2 * bool(self.past_rows)
        return self.fitted_rows**2 * matrices, past

    def elements(self, race: bool) -> int:
        """In the units by which problems are gathered into chunks."""
        variables, (fixed, past) = self.layout.variables, self.matrix_entries
        beam = self.rows * self.layout.categories * (race and variables > 1)
        # A past takes many calls, so it pays to share them among more problems than suit the cache.
        remembered = self.past_rows * variables // 8 + past // 32
        return self.rows * (variables + 8) + fixed // 16 + remembered + beam


def upper_bound(estimate: Estimate) -> Overhead:
    """Of the costliest method that `auto` may choose for a request of this shape."""
    policy, samples = estimate.policy, estimate.samples
    layout = fitted_layout(policy.layout)
    if layout is None or not has_room(layout, samples):
        return Overhead()
    race = estimate.reward.deterministic and policy.layout.distribution != "mixed"
    race = race and can_race(layout, policy.problems, samples, beam=False)
    beam = race and can_race(layout, policy.problems, samples, True) and _may_need_a_beam(policy)
    replicates, fitted = split_budget(layout, samples, race)
    rows, repeats = samples // replicates, policy.problems * replicates
    past = past_rows_of(estimate) if replicates == 1 and policy.layout.family.is_choice else 0
    # Where rows repeat, a prior in float64 joins the usual five.
    factorisations = 7 if _outcomes(layout) <= 8 * rows else 5
    size = FitSize(layout, rows, fitted, past, factorisations)
    together = min(repeats, max(1, BLOCK_ELEMENTS / size.elements(race=False)))
    # A compound's rows are held twice, and a subset's beam takes two steps' time for each item.
    doubled = 1 if policy.layout.family.is_choice else 2
    chunks = min(repeats, -(-repeats * doubled * size.elements(race) // BLOCK_ELEMENTS))

    draws = repeats * _draw_seconds(layout, rows, race, beam)
    draws += chunks * (_DRAW_SECONDS + beam * doubled * layout.variables * _BEAM_STEP_SECONDS)
    smallest = size._replace(fitted_rows=min(fitted, LEAST_FITTED_ROWS))
    fits = min(repeats * size.seconds, max(MOST_SECONDS, repeats * smallest.seconds))
    fits += chunks * (_FIT_SECONDS + _PAST_SECONDS * bool(past))

    # A reward that no prior suits may call for twice the usual matrices.
    fixed, remembered = size.matrix_entries
    row = layout.variables * _BYTES_PER_VALUE[layout.family.is_bit]
    worst = together * (4 * (2 * fixed + remembered) + past * row) + rows * (row + _BYTES_PER_ROW)
    worst += _BYTES_PER_BEAM_ENTRY * rows * layout.categories * (race and layout.variables > 1)
    usual = samples // split_budget(layout, samples, race=False)[0] * (row + _BYTES_PER_ROW)
    return Overhead(draws, fits, usual, int(worst) - usual)


def gradient_estimator(estimate: Estimate) -> str | None:
    """The one that `auto` may hand a request to, if it can use the reward's gradients."""
    policy, reward, family = estimate.policy, estimate.reward, estimate.policy.layout.family
    if reward.is_table or not reward.differentiable or reward.per_example:
        return None
    if policy.problems * estimate.samples * point_elements(policy) > _MOST_POINT_VALUES:
        return None
    # A failed row is a jump in the reward, which no gradient shows.
    if family.is_real and reward.on_missing == "refuse":
        return "pathwise"
    # A study keeps no gradients. `precision` stops on an interval, which a flip keeps wide. And a
    # dropped row would take its whole replicate with it.
    needs_values = estimate.study or estimate.precision or reward.on_missing == "drop"
    return "corrected_reinmax" if family.is_choice and not needs_values else None


def study_cost(layout: Layout, past_rows: int) -> tuple[float, int]:
    """The seconds and bytes of fitting a prior to a study's rows, and of a gradient from those."""
    tuning = 6 * _past_seconds(layout, min(past_rows, MOST_REMEMBERED_ROWS))
    seconds = _FIT_SECONDS + _PAST_SECONDS + tuning + _past_seconds(layout, past_rows)
    return seconds, 60 * past_rows**2 + 64 * past_rows * layout.variables


def fitted_layout(layout: Layout) -> Layout | None:
    """The variables that a surrogate sees: a subset's items as bits, or a mixed problem's
    categorical and Bernoulli parts as one. None if there are none to fit."""
    if layout.family.is_choice:
        return layout
    if layout.family.is_subset:
        return Layout("bernoulli", layout.shape)
    if not (parts := [member for member in layout.members if member.family.is_choice]):
        return None
    variables = sum(part.variables for part in parts)
    if all(part.family.is_bit for part in parts):
        return Layout("bernoulli", (variables,))
    joined = Layout("categorical", (variables, max(part.categories for part in parts)))
    affordable = joined.parameters <= max(_MOST_PADDING * layout.parameters, _SMALL_TABLE)
    return joined if affordable else None


def narrowed(layout: Layout, variables: int) -> Layout:
    """A layout from `fitted_layout`, with another number of variables."""
    return Layout(layout.distribution, (variables, *layout.engine_shape[1:]))


def has_room(layout: Layout, samples: int) -> bool:
    fitting = MOST_VALUES // (2 * layout.variables)
    return min(samples, fitting) >= LEAST_ROWS and layout.categories > 1


def most_rows(layout: Layout, race: bool) -> int:
    """In one replicate."""
    most = _MOST_ROWS if race or layout.variables == 1 else _MOST_SCORED_ROWS
    return min(MOST_VALUES // layout.variables, most)


def split_budget(layout: Layout, samples: int, race: bool) -> tuple[int, int]:
    """The number of replicates, and the most rows of each that are worth fitting."""
    most = most_rows(layout, race)
    useful = max(_ROWS_PER_OUTCOME * _outcomes(layout), _PLENTY_OF_ROWS)
    # Each of several replicates has at least half of `most`, so none is fitted worse than one.
    return -(-samples // most), min(_MOST_FITTED_ROWS, most // 2, samples, useful)


def can_race(layout: Layout, problems: int, samples: int, beam: bool) -> bool:
    """Whether sampling without replacement stays within the limits. `beam` says that it is likely
    to end in a beam search."""
    rows = min(samples, most_rows(layout, race=True))
    search = _beam_seconds(layout, rows) + _BEAM_STEP_SECONDS * layout.variables
    return (
        (layout.variables == 1 or rows * layout.categories <= _MOST_BEAM_ENTRIES)
        and search <= _MOST_BEAM_SECONDS
        and problems * samples / rows * _draw_seconds(layout, rows, True, beam) <= MOST_SECONDS
    )


def past_rows_of(estimate: Estimate) -> int:
    """The most rows of a study or a `state` that a surrogate uses."""
    if estimate.study is not None:
        return estimate.study.past_rows if estimate.study.past_rows >= _LEAST_STUDY_ROWS else 0
    layout, problems = estimate.policy.layout, estimate.policy.problems
    if estimate.state is None or (estimate.batched and estimate.problem_ids is None):
        return 0
    rows = min(rows_that_state_holds(layout, problems), MOST_VALUES // (2 * layout.variables))
    if problems * _past_seconds(layout, rows) > _MOST_PAST_SECONDS:
        rows = min(rows, _USEFUL_PAST_ROWS)
    return rows if rows >= LEAST_ROWS else 0


def state_bytes_per_row(layout: Layout) -> int:
    """The packed sample, and its reward."""
    return -(-layout.variables * (layout.categories - 1).bit_length() // 8) + 8


def rows_that_state_holds(layout: Layout, problems: int) -> int:
    room = MOST_STATE_BYTES // problems - STATE_BYTES_PER_PROBLEM
    return min(MOST_REMEMBERED_ROWS, room // state_bytes_per_row(layout))


@np.errstate(over="ignore", under="ignore")
def chance_of_a_repeat(policy: Policy) -> np.ndarray:
    """[problems]: the chance that two draws of categorical or Bernoulli variables are the same."""
    logits = policy.logits
    if policy.layout.family.is_bit:
        agree = (1 + np.tanh(logits / (2 * policy.temperature)) ** 2) / 2
    else:
        odds = np.exp((logits - logits.max(2, keepdims=True)) / policy.temperature)
        agree = np.square(odds).sum(2) / odds.sum(2) ** 2
    return np.asarray(agree.prod(1))


def _may_need_a_beam(policy: Policy) -> bool:
    """The one thing that a price reads from logits: a beam's steps would put most small requests
    on a thread. A request too large to scan quickly is assumed to need one."""
    if not policy.layout.family.is_choice or policy.logits.size > _MOST_SCANNED_LOGITS:
        return True
    return bool(chance_of_a_repeat(policy).max() > RARE_REPEAT)


def _outcomes(layout: Layout) -> int:
    """Capped, since only a small number of them matters."""
    outcomes: int = layout.categories ** min(layout.variables, 16)
    return outcomes


def _draw_seconds(layout: Layout, rows: int, race: bool, beam: bool) -> float:
    per_value = _SECONDS_PER_DRAWN_VALUE[layout.family.is_bit]
    plain = rows * (_SECONDS_PER_DRAWN_ROW + layout.variables * per_value)
    seconds = plain * (_DRAWS_PER_RACED_ROW if race else 1)
    seconds += _SECONDS_PER_DRAWN_LOGIT * layout.parameters
    return seconds + beam * _beam_seconds(layout, rows)


def _beam_seconds(layout: Layout, rows: int) -> float:
    return _SECONDS_PER_BEAM_ENTRY * layout.categories * (1 + (layout.variables - 1) * rows)


def _past_seconds(layout: Layout, rows: int) -> float:
    return _SHARE_OF_A_SQUARE * (_solve_seconds(rows) + rows**2 * _comparison_seconds(layout))


def _comparison_seconds(layout: Layout) -> float:
    per_value = _SECONDS_PER_COMPARED_VALUE[layout.family.is_bit]
    return _SECONDS_PER_COMPARED_PAIR + layout.variables * per_value


def _solve_seconds(rows: int) -> float:
    return _SOLVE_SECONDS + _SECONDS_PER_KERNEL_ENTRY * rows**2 + _SECONDS_PER_CUBED_ROW * rows**3
