"""A comparison as a picture: error against reward evaluations, on log axes."""

import math
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.replies import ComparedEstimator

Curve = list[ComparedEstimator]

# An error this far under the largest is rounding, and would flatten every other line.
_ROUNDING = 1e-20
_MARKERS = "os^D"


def check_destination(path: Path) -> None:
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise Failure(f"--plot {path}: give the file an ending such as .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise Failure(f"--plot {path}: the folder {path.parent} does not exist.")


def draw(curves: list[Curve], labels: list[str], path: Path, subtitle: str) -> None:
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
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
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
