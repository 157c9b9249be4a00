"""The stored measurements as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.error.driver import geometric_mean

Records = list[dict[str, Any]]

# A surrogate that fits exactly leaves only rounding, a ratio that would swamp any mean.
LARGEST_RATIO = 1e4
_ERROR_BARS = "Coverage | Width | Unresolved"


def render(stored: dict[str, Records]) -> str:
    sections = []
    if "cells" in stored and "rivals" in stored:
        paired = [a | b for a, b in zip(stored["cells"], stored["rivals"], strict=True)]
        sections.append(_cells(_merged(paired, "budget")))
    if "others" in stored:
        sections.append("## Other problems\n\n" + _comparison(_merged(stored["others"], "budget")))
    writers = {"noise": _noise, "additive": _additive, "time": _time, "training": _training}
    writers["control"] = _control
    sections += [write(stored[name]) for name, write in writers.items() if name in stored]
    return "\n\n".join(sections)


def _merged(records: Records, axis: str) -> Records:
    """One record for each cell. Over its instances, errors take a geometric mean."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record[axis]):
        groups[record[axis], record["regime"], record["problem"]].append(record)
    cells = []
    for group in groups.values():
        cell = dict(group[0])
        cell |= {
            key: np.mean([r[key] for r in group]) for key in ("coverage", "width", "unresolved")
        }
        error = geometric_mean([r["error"] for r in group])
        cell["over_rloo"] = geometric_mean([r["plain"] for r in group]) / error
        if "rivals" in cell:
            rivals = {n: geometric_mean([r["rivals"][n] for r in group]) for n in cell["rivals"]}
            cell["best"] = min(rivals, key=rivals.__getitem__)
            cell["over_best"] = rivals[cell["best"]] / error
        cells.append(cell)
    return cells


def _mean(cells: Records, key: str) -> str:
    return _number(geometric_mean([min(cell[key], LARGEST_RATIO) for cell in cells]))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e5 else f"{value:.3g}"


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header, " | ".join("---" for _ in header.split("|"))]
    lines += [" | ".join(map(str, row)) for row in rows]
    return "\n".join(f"| {line} |" for line in lines)


def _error_bars(cell: dict[str, Any]) -> list[str]:
    return [f"{cell['coverage']:.1%}", f"{cell['width']:.1f}", f"{cell['unresolved']:.0%}"]


def _comparison(cells: Records) -> str:
    return _table(
        "Budget | Logits | Problem | RLOO / auto | Best / auto | Best | " + _ERROR_BARS,
        (
            [
                *(cell[key] for key in ("budget", "regime", "problem")),
                *(_number(cell[key]) for key in ("over_rloo", "over_best")),
                f"`{cell['best']}`",
                *_error_bars(cell),
            ]
            for cell in cells
        ),
    )


def _cells(cells: Records) -> str:
    budgets = sorted({cell["budget"] for cell in cells})
    groups = {str(budget): [c for c in cells if c["budget"] == budget] for budget in budgets}
    groups["all but the smallest"] = [cell for cell in cells if cell["budget"] > budgets[0]]
    summary = _table(
        "Budget | RLOO / auto | Best / auto | Best / auto, worst cell",
        (
            [
                name,
                _mean(g, "over_rloo"),
                _mean(g, "over_best"),
                f"{min(c['over_best'] for c in g):.2f}",
            ]
            for name, g in groups.items()
        ),
    )
    note = f"Geometric means, with no cell counted above {LARGEST_RATIO:,.0f}:"
    return "\n\n".join(["## Squared error", _comparison(cells), note, summary])


def _noise(records: Records) -> str:
    cells = _merged(records, "noise")
    table = _table(
        "Noise | Logits | Problem | RLOO / auto | " + _ERROR_BARS,
        (
            [c["noise"], c["regime"], c["problem"], _number(c["over_rloo"]), *_error_bars(c)]
            for c in cells
        ),
    )
    means = [
        f"{_mean([cell for cell in cells if cell['noise'] == level], 'over_rloo')} at noise {level}"
        for level in sorted({cell["noise"] for cell in cells})
    ]
    overall = f"Geometric mean {_mean(cells, 'over_rloo')}: {', '.join(means)}."
    return "\n\n".join(["## Noisy rewards", table, overall])


def _additive(records: Records) -> str:
    rows = ([r["shape"], f"{r['error']:.0e}", ", ".join(r["statuses"])] for r in records)
    return "## Additive rewards\n\n" + _table("Logits | Worst relative error | Status", rows)


def _time(records: Records) -> str:
    seconds, ratios = ([r[key] for r in records] for key in ("seconds", "ratio"))
    return (
        f"## Time\n\nA request takes {1e3 * min(seconds):.0f} to {1e3 * max(seconds):.0f}"
        f" ms, as long as {min(ratios):.0f} to {max(ratios):.0f} `rloo` requests."
    )


def _training(records: Records) -> str:
    rows = [
        [
            record["problem"],
            "{auto}, {rloo}".format(**record["rates"]),
            "{:.2f} ({:.2f} to {:.2f})".format(record["savings"][0], *record["range"]),
            *(f"{saving:.2f}" for saving in record["savings"][1:]),
        ]
        for record in records
    ]
    header = "Problem | Rates (auto, RLOO) | Evaluations (90% range) | Repeats merged | Steps"
    return "## Training: how many times fewer\n\n" + _table(header, [*rows, _mean_savings(records)])


def _control(records: Records) -> str:
    rows = [[r["problem"], r["rate"], *(f"{s:.2f}" for s in r["savings"])] for r in records]
    table = _table(
        "Problem | Rate | Evaluations | Repeats merged | Steps", [*rows, _mean_savings(records)]
    )
    return "## Control: how many times fewer RLOO needs at half the samples\n\n" + table


def _mean_savings(records: Records) -> list[str]:
    means = np.prod([record["savings"] for record in records], 0) ** (1 / len(records))
    return ["geometric mean", "", *(f"{mean:.2f}" for mean in means)]
