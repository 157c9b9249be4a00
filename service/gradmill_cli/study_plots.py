"""A study as a picture: its best reward against evaluations, and each variable's effect."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gradmill_cli.plots import save
from gradmill_protocol.studies.variables import Value, Variable, nearest_samples
from gradmill_protocol.validation.settings import read_settings
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.study_replies import StudyReply
from gradmill_protocol.wire.tensors import Array

_SHOWN_VARIABLES = 24
# A value's effect is shrunk as if it had this many more rows, with no effect.
_PRIOR_ROWS = 1.0
_SWEEPS = 40
# An ordered variable's values are pooled into this many ranges: alone, each has too few rows.
_RANGES = 5
_MOST_ELEMENTS = 2**20
_LONGEST_LABEL = 24


def draw(
    study: StudyReply, variables: list[Variable], rows: Any, rewards: Array, path: Path
) -> None:
    if study.best is None:
        raise Failure("--plot: no row of this study has earned a reward yet.")
    figure = Figure(figsize=(12, 5.5), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_progress(left, study, rewards)
    paid = ~np.isnan(rewards)
    if study.variables:
        rows = nearest_samples(read_settings(rows, tuple(variables)), variables)
    gains = -rewards[paid] if study.minimize else rewards[paid]
    _draw_effects(
        right, [v.name for v in variables], *variable_effects(rows[paid], gains, variables)
    )
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(study.name, x=0.01, ha="left", fontweight="bold", parse_math=False)
    save(figure, path)


def variable_effects(
    samples: Array, rewards: Array, variables: list[Variable]
) -> tuple[Array, list[str]]:
    """For each variable, the gain from its worst value to its best, and that value or range."""
    sizes, ordered = [v.size for v in variables], [v.ordered for v in variables]
    widths = np.where(ordered, np.ceil(np.divide(sizes, _RANGES)), 1).astype(np.int32)
    effects = value_effects(samples // widths, rewards, (-(-np.array(sizes) // widths)).tolist())
    firsts = widths * [np.nanargmax(effect) for effect in effects]
    lasts = np.minimum(firsts + widths, sizes) - 1
    ends = zip(variables, firsts, lasts, strict=True)
    values = (v.values_at(v.coordinates_at(np.unique([a, b]))) for v, a, b in ends)
    bests = [" to ".join(map(_label, each)) for each in values]
    return np.array([np.nanmax(effect) - np.nanmin(effect) for effect in effects]), bests


def value_effects(samples: Array, rewards: Array, sizes: list[int]) -> list[Array]:
    """For each variable, what each value adds in an additive fit; NaN for a value never tried.

    A search changes few variables at a time, so plain means by value would credit every variable
    with the gains of the others.
    """
    latest = slice(-(_MOST_ELEMENTS // len(sizes)), None)
    columns, residuals = samples[latest].T.copy(), rewards[latest] - rewards[latest].mean()
    counts = [np.bincount(values, minlength=k) for values, k in zip(columns, sizes, strict=True)]
    effects = [np.zeros(size) for size in sizes]
    for _ in range(_SWEEPS):
        for values, count, effect in zip(columns, counts, effects, strict=True):
            residuals += effect[values]
            sums, shrunk = np.bincount(values, residuals, len(effect)), count + _PRIOR_ROWS
            # The level is fitted with each variable, so that a common value is not shrunk by it.
            level = (sums / shrunk).sum() / (count / shrunk).sum()
            effect[:] = (sums - level * count) / shrunk
            residuals -= effect[values] + level
    return [np.where(count, e, np.nan) for count, e in zip(counts, effects, strict=True)]


def _label(value: Value) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_LABEL else text[:_LONGEST_LABEL] + "..."


def _draw_progress(axes: Axes, study: StudyReply, rewards: Array) -> None:
    assert study.best is not None
    spent, failed = np.arange(1, len(rewards) + 1), np.isnan(rewards)
    axes.scatter(spent, rewards, s=9, color="0.65", linewidths=0, label="an evaluation")
    record = (np.fmin if study.minimize else np.fmax).accumulate(rewards)
    if study.deterministic:
        axes.step(spent, record, where="post", label="the best so far")
    else:
        axes.step(spent, record, where="post", linestyle=":", label="the luckiest draw so far")
        mean, interval = study.best.reward, study.best.interval or 0.0
        axes.axhline(mean, color="C2", label="the best row's estimated mean, with its 95% interval")
        axes.axhspan(mean - interval, mean + interval, color="C2", alpha=0.2, linewidth=0)
    if failed.any():
        floor = np.full(failed.sum(), 0.015)
        along_axis = axes.get_xaxis_transform()
        axes.plot(spent[failed], floor, "|", color="C3", transform=along_axis, label="a failure")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="evaluations", ylabel="reward")
    axes.set_title("Best reward against evaluations", loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False)
    axes.grid(alpha=0.25)


def _draw_effects(axes: Axes, names: list[str], spans: Array, bests: list[str]) -> None:
    shown = np.argsort(-spans, kind="stable")[:_SHOWN_VARIABLES]
    bars = axes.barh(range(len(shown)), spans[shown])
    axes.set_yticks(range(len(shown)), [_label(names[v]) for v in shown], parse_math=False)
    labels = [f"best at {bests[v]}" if spans[v] else "no effect seen" for v in shown]
    axes.bar_label(bars, labels, padding=3, fontsize=8, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.01)
    axes.set_xlabel("reward from its worst value to its best, in an additive fit")
    some = f", the largest {len(shown)} of {len(spans):,}" if len(shown) < len(spans) else ""
    axes.set_title(f"Each variable's effect{some}", loc="left")
