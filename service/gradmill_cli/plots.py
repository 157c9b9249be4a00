"""The pictures of `--plot`: a comparison's errors, and a study's progress and effects."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from gradmill_protocol.studies.variables import Value, Variable, nearest_samples
from gradmill_protocol.validation.settings import read_settings
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.replies import ComparedEstimator
from gradmill_protocol.wire.study_replies import StudyReply
from gradmill_protocol.wire.tensors import Array

Curve = list[ComparedEstimator]

# An error this far under the largest is rounding, and would flatten every other line.
_ROUNDING = 1e-20
_MARKERS = "os^D"

_SHOWN_VARIABLES = 24
# A value's effect is shrunk as if it had this many more rows, with no effect.
_PRIOR_ROWS = 1.0
_SWEEPS = 40
# An ordered variable's values are pooled into this many ranges: alone, each has too few rows.
_RANGES = 5
_MOST_ELEMENTS = 2**20
_LONGEST_LABEL = 24


def check_destination(path: Path) -> None:
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise Failure(f"--plot {path}: give the file an ending such as .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise Failure(f"--plot {path}: the folder {path.parent} does not exist.")


def draw_comparison(curves: list[Curve], labels: list[str], path: Path, subtitle: str) -> None:
    """`curves` holds each estimator's results from the full budget down, best estimator first."""
    figure = Figure(figsize=(9, max(5, 1 + 0.22 * len(curves))), dpi=130, layout="constrained")
    axes = figure.subplots()
    known = curves[0][0].mse is not None
    if known:
        # A smaller budget may not pay for the exact gradient, and variance alone hides a bias.
        curves = [c[:1] + [r for r in c[1:] if r.unbiased or r.mse is not None] for c in curves]
    errors = [_error(result) for curve in curves for result in curve]
    visible = [error for error in errors if error > _ROUNDING * max(errors)] or [1.0]
    # A log axis has no zero, so exact results lie on a line of their own below the rest.
    floor = 10.0 ** (math.floor(math.log10(min(visible))) - 1)
    colours = colormaps["tab10"]
    for rank, curve in enumerate(curves):
        points = sorted((r.evaluations, max(_error(r), floor)) for r in curve if r.evaluations)
        axes.plot(
            [evaluations for evaluations, _ in points],
            [error for _, error in points],
            color=colours(rank % colours.N),
            marker=_MARKERS[rank // colours.N % len(_MARKERS)],
            markersize=4.5,
            linestyle="-" if curve[0].unbiased else "--",
            alpha=1 if points else 0,
            label=labels[rank] + ("" if points else " (closed form)"),
        )
    exact = any(r.evaluations and _error(r) <= floor for curve in curves for r in curve)
    _set_scales(axes, floor, max(visible), exact)
    axes.set_xlabel("reward evaluations per problem")
    axes.set_ylabel("mean squared error of the gradient" if known else "variance (bias is unknown)")
    axes.set_title(f"Error against evaluations\n{subtitle}", loc="left", parse_math=False)
    figure.legend(loc="outside right center", title="best first; dashed is biased", frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}.") from None


def _set_scales(axes: Axes, floor: float, largest: float, with_exact_line: bool) -> None:
    if not any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
        axes.set(xlim=(1, 2), ylim=(floor, largest))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if with_exact_line:
        axes.set_ylim(floor / 2, largest * 2)
        ticks = [tick for tick in axes.get_yticks() if 2 * floor < tick < 2 * largest]
        powers = [f"$10^{{{math.log10(tick):.0f}}}$" for tick in ticks]
        axes.set_yticks([floor, *ticks], ["exact", *powers])
        axes.set_yticks([], minor=True)


def _error(result: ComparedEstimator) -> float:
    return result.variance if result.mse is None else result.mse


def draw_study(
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
    _save(figure, path)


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
