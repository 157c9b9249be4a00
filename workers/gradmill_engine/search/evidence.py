"""Which of a study's outcomes a model is fitted to. Its time grows as the cube of their number."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradmill_protocol.studies.rows import StudyRows
from gradmill_protocol.wire.tensors import Array

# Of the outcomes that are chosen for a deterministic reward, about one in this many is chosen for
# its reward, and the others for being near.
_NEAR_PER_BEST = 4
# In units of the best reward's lead over the median.
_LONGEST_TAIL = 3.0
_EXCESS_FAILURE_RATE = 0.2

_LEAST_PATIENCE = 100
# Suggestions without a better reward, for each row that differs from the best in one variable.
_PATIENCE_PER_NEIGHBOUR = 4
# A lucky draw hides real progress for a long time.
_NOISY_PATIENCE = 8
_ORDERED_NEIGHBOURS = 8

# Under the median outcome, in units of the best one's lead over it: where outliers begin, and
# where a cliff is clipped.
_OUTLIER_DEPTH, _CLIFF_DEPTH = 8.0, 2.0
# Luck that strikes a fifth of the time passes this many repeats once in 125 times.
_REPEATS = 3
# Among fewer rows, the lead is often small by chance.
_LEAST_ROWS = 12


class Evidence(NamedTuple):
    """Distinct samples, and what `Totals` says of each."""

    samples: Array
    counts: Array
    means: Array
    squares: Array
    noisy: bool

    def standardised(self) -> tuple[Array, float, float]:
        """Return the standardised means, with the centre and the scale that were used."""
        centre = float(self.means.mean())
        centred = self.means - centre
        variance = (self.counts @ centred**2 + self.squares.sum()) / self.counts.sum()
        scale = float(np.sqrt(variance)) or 1.0
        return centred / scale, centre, scale


def rewarded(rows: StudyRows, among: Array | bool = True) -> Array:
    """The outcomes that have earned a reward, in any of the rows that are true in `among`."""
    seen = np.zeros(len(rows.outcomes), bool)
    seen[rows.outcome_of[among & ~np.isnan(rows.rewards)]] = True
    return np.flatnonzero(seen)


def reliable(rows: StudyRows, among: Array) -> Array:
    """Leave out the rewarded outcomes that fail much more often than the others, beyond chance."""
    # Each has had one success to get here, which says nothing about its rate.
    tries = rows.tries[among] - 1
    failures = tries + 1 - rows.totals.counts[among]
    usual = (failures.sum() - failures + 0.5) / (tries.sum() - tries + 1)
    margin = np.maximum(2 * np.sqrt(tries * usual * (1 - usual)), _EXCESS_FAILURE_RATE * tries)
    flaky = (failures > 1) & (failures > usual * tries + margin)
    return among if flaky.all() else np.asarray(among[~flaky])


def near(rows: StudyRows, among: Array, centre: Array, most: int) -> Array:
    """Up to `most` of the outcomes `among`. Noisy ones are chosen without a look at their rewards,
    since choosing the lucky would raise every estimate."""
    if len(among) <= most:
        return among
    rank = _ranks((rows.outcomes[among] != centre).sum(1))
    if rows.definition.deterministic:
        rank = np.minimum(rank, _NEAR_PER_BEST * _ranks(-rows.totals.means[among]))
    return np.asarray(among[np.sort(np.argpartition(rank, most)[:most])])


def promising(rows: StudyRows, among: Array, most: int) -> Array:
    """Up to `most` noisy outcomes: those that stand highest above the mean, and the latest."""
    if len(among) <= most:
        return among
    counts, means = rows.totals.counts[among], rows.totals.means[among]
    lead = (means - means.mean()) * counts / (counts + 1)
    rank = np.minimum(_ranks(-lead), np.arange(len(among))[::-1])
    return np.asarray(among[np.sort(np.argpartition(rank, most)[:most])])


def of_rewards(rows: StudyRows, chosen: Array) -> Evidence:
    counts, means, squares = (column[chosen] for column in rows.totals)
    if rows.definition.deterministic:
        means = _compress_lower_tail(means)
    noisy = not rows.definition.deterministic
    return Evidence(rows.outcomes[chosen], counts, means, squares, noisy)


def of_failures(rows: StudyRows, centre: Array, most: int) -> Evidence:
    """The outcomes nearest `centre`, with a reward of 1 for a row that failed and 0 otherwise."""
    chosen = np.argsort((rows.outcomes != centre).sum(1), kind="stable")[:most]
    chosen = chosen[rows.tries[chosen] > 0]
    tries = rows.tries[chosen]
    share = 1 - rows.totals.counts[chosen] / tries
    return Evidence(rows.outcomes[chosen], tries, share, tries * share * (1 - share), noisy=True)


def median_and_lead(rewards: Array) -> tuple[float, float]:
    """The upper median, and the best reward's lead over it. A deep penalty distorts neither."""
    median = float(np.partition(rewards, len(rewards) // 2)[len(rewards) // 2])
    return median, float(rewards.max()) - median


def _compress_lower_tail(rewards: Array) -> Array:
    """Rewards under the median on a log scale, so that a cliff or a large penalty does not drown
    the differences among good rows."""
    median, scale = median_and_lead(rewards)
    if not scale:
        return rewards
    below = np.log(scale + (median - rewards).clip(min=0)) - np.log(scale)
    return np.asarray(np.maximum(rewards, median) - scale * below.clip(max=_LONGEST_TAIL))


def _ranks(values: Array) -> Array:
    """Rank from 0 for the least. Ties go to the later value."""
    ranks = np.empty(len(values), np.int64)
    ranks[len(values) - 1 - np.argsort(values[::-1], kind="stable")] = np.arange(len(values))
    return ranks


def since_last_restart(rows: StudyRows) -> Array:
    """[rows]: whether each came after the last time that the search stopped improving, and started
    afresh somewhere else. Nothing is kept between suggestions, so that is worked out from the rows.

    Only suggested rows use up patience: a log of other rows says nothing about being stuck.
    """
    definition = rows.definition
    others = np.array(definition.sizes) - 1
    neighbours = np.where(definition.ordered, np.minimum(others, _ORDERED_NEIGHBOURS), others).sum()
    patience = max(_LEAST_PATIENCE, _PATIENCE_PER_NEIGHBOUR * int(neighbours))
    patience *= 1 if definition.deterministic else _NOISY_PATIENCE
    suggested = rows.suggested_at >= 0
    spent, rewards = np.cumsum(suggested), np.nan_to_num(rows.rewards, nan=-np.inf)
    start = incumbent = 0
    while incumbent < len(rows):
        end = int(np.searchsorted(spent, spent[incumbent] + patience)) + 1
        # Rows that were still pending at a restart would lead straight back.
        late = suggested[incumbent:end] & (rows.suggested_at[incumbent:end] < start)
        best = incumbent + int(np.where(late, -np.inf, rewards[incumbent:end]).argmax())
        if best > incumbent:
            incumbent = best
        elif end > len(rows):
            break
        else:
            start = incumbent = end
    return np.asarray(np.where(suggested, rows.suggested_at, np.arange(len(rows))) >= start)


class _Outliers(NamedTuple):
    """Outcomes of a noisy study that have earned only rewards far below all others.

    A cliff, such as the penalty for a forbidden row, strikes the same rows every time. Its depth
    drowns the differences among good rows and says nothing about them, so it is clipped. Bad luck
    may strike the best row too, so it must count in full. Only repeats can tell the two apart.
    """

    outcomes: Array
    repeats: Array
    floor: float


def to_repeat(rows: StudyRows) -> Array:
    """Samples whose evaluation would help to tell a cliff from bad luck, the most useful first."""
    outliers = _outliers(rows)
    if outliers is None or outliers.repeats.sum() >= _REPEATS:
        return rows.outcomes[:0]
    order = np.argsort(outliers.repeats[:_REPEATS], kind="stable")
    return np.asarray(rows.outcomes[outliers.outcomes[order]])


def clipped(rows: StudyRows) -> StudyRows:
    """Clip the rewards of cliffs, once repeats have shown that they are not bad luck."""
    outliers = _outliers(rows)
    if outliers is None or outliers.repeats.sum() < _REPEATS:
        return rows
    # A good outcome keeps its low draws, or its mean would rise.
    low = (rows.totals.means < outliers.floor)[rows.outcome_of] & ~np.isnan(rows.rewards)
    return replace(rows, rewards=np.where(low, outliers.floor, rows.rewards))


def _outliers(rows: StudyRows) -> _Outliers | None:
    """None if there is no outlier, or if one outcome has earned an outlier and a usual reward."""
    if rows.definition.deterministic or rows.totals.counts.sum() < _LEAST_ROWS:
        return None
    median, lead = median_and_lead(rows.totals.means[rows.totals.counts > 0])
    if not lead:
        return None
    outcomes = np.unique(rows.outcome_of[rows.rewards < median - _OUTLIER_DEPTH * lead])
    floor = median - _CLIFF_DEPTH * lead
    if not len(outcomes) or np.isin(rows.outcome_of[rows.rewards > floor], outcomes).any():
        return None
    return _Outliers(outcomes, rows.tries[outcomes] - 1, floor)
