"""The stored measurements as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.error.driver import geometric_mean
from benchmarks.error.sizes import REAL

Records = list[dict[str, Any]]

# A surrogate that fits exactly leaves only rounding, a ratio that would swamp any mean.
LARGEST_RATIO = 1e4


def render(stored: dict[str, Records]) -> str:
    sections = {
        "cells": ("Squared error: RLOO's over auto's (the best rival's over auto's)", _cells),
        "noise": ("Noisy rewards: RLOO's squared error over auto's", _noise),
        "others": ("Other problems", _others),
        "additive": ("Additive rewards", _additive),
        "state": ("Squared error without state over that with it (evaluations spent)", _state),
        "training": ("Evaluations of tuned RLOO over those of auto with state", _training),
        "scale": ("Size", _scale),
        "release": ("Squared error over that of release 0.1.0", _release),
    }
    return "\n\n".join(
        f"## {title}\n\n{write(stored[name])}"
        for name, (title, write) in sections.items()
        if name in stored
    )


def _grouped(records: Records, *keys: str) -> dict[tuple[Any, ...], Records]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[key] for key in keys)].append(record)
    return groups


def _merged(records: Records, axis: str) -> Records:
    """One record for each cell. Over its instances, errors take a geometric mean."""
    cells = []
    for group in _grouped(records, axis, "regime", "problem").values():
        cell, error = dict(group[0]), geometric_mean([r["error"] for r in group])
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
    return f"{value:,.0f}" if 10 <= value < 1e5 else f"{value:#.2g}"


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header, " | ".join("---" for _ in header.split("|"))]
    lines += [" | ".join(map(str, row)) for row in rows]
    return "\n".join(f"| {line} |" for line in lines)


def _grid(cells: Records, down: str, across: str, entry: Callable[[Records], str]) -> str:
    columns = [value for (value,) in _grouped(cells, across)]
    rows = (
        [label, *(entry([c for c in row if c[across] == column]) for column in columns)]
        for (label,), row in _grouped(cells, down).items()
    )
    return _table(" | ".join([down.capitalize(), *map(str, columns)]), rows)


def _cells(records: Records) -> str:
    def entry(cells: Records) -> str:
        return f"{_mean(cells, 'over_rloo')} ({_mean(cells, 'over_best')})"

    cells = [
        cell | {"kind": "real" if cell["problem"] in REAL else "synthetic"}
        for cell in _merged(records, "budget")
    ]
    tables = [f"Geometric means, with no cell counted above {LARGEST_RATIO:,.0f}:"]
    tables += [_grid(cells, down, "budget", entry) for down in ("kind", "problem")]
    for group in _grouped(cells, "budget").values():
        worst = min(group, key=lambda cell: cell["over_best"])
        note = "At {budget} samples. The worst cell is {problem} {regime}, against `{best}`:"
        tables += [note.format(**worst), _grid(group, "problem", "regime", entry)]
    return "\n\n".join(tables)


def _noise(records: Records) -> str:
    return _grid(_merged(records, "noise"), "noise", "regime", lambda c: _mean(c, "over_rloo"))


def _others(records: Records) -> str:
    rows = (
        [
            c["problem"],
            c["regime"],
            c["budget"],
            _number(c["over_rloo"]),
            _number(c["over_best"]),
            f"`{c['best']}`",
        ]
        for c in _merged(records, "budget")
    )
    return _table("Problem | Logits | Samples | RLOO / auto | Best / auto | Best", rows)


def _additive(records: Records) -> str:
    rows = ([r["shape"], f"{r['error']:.0e}", ", ".join(r["statuses"])] for r in records)
    return _table("Logits | Worst relative error | Status", rows)


def _state(records: Records) -> str:
    def entry(cells: Records) -> str:
        return f"{_mean(cells, 'gain')} ({np.mean([cell['spent'] for cell in cells]):.0f})"

    return _grid(records, "problem", "regime", entry)


def _training(records: Records) -> str:
    rows = (
        [
            r["problem"],
            r["budgets"],
            ", ".join(f"{s:.2f}" for s in r["savings"]),
            f"{geometric_mean(r['savings']):.2f}",
        ]
        for r in records
    )
    return _table("Problem | RLOO's evaluations | Saving at each | Geometric mean", rows)


def _scale(records: Records) -> str:
    return _table("What | Figure", ([r["what"], f"{r['figure']:.2f}"] for r in records))


def _release(records: Records) -> str:
    def entry(cells: Records) -> str:
        ratios = [cell["now"] / cell["then"] for cell in cells]
        return f"{geometric_mean(ratios):.2f} (worst {max(ratios):.2f})"

    return _grid(records, "group", "budget", entry)
