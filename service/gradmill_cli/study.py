"""`gradmill study`: a key's studies, one of them, its rows, or its picture."""

import csv
import math
import sys
from pathlib import Path
from typing import TextIO

from gradmill import Study
from gradmill_cli.documents import as_json, connect
from gradmill_cli.failures import Failure, needing_extra
from gradmill_protocol.wire.study_replies import BestRow, StudyReply

_SHOWN_VALUES = 200


def list_studies(url: str | None, *, json: bool) -> None:
    with connect(url) as client:
        found = [client.study(summary.name).describe() for summary in client.studies()]
    if json:
        print(as_json([study.model_dump(mode="json") for study in found]))
    elif not found:
        print("This key has no studies.")
    else:
        rows = [("created", "variables", "evaluations", "best", "name"), *map(_cells, found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for *figures, name in rows:
            print(*map(str.rjust, figures, widths), name, sep="  ")


def show(name: str, url: str | None, export: str | None, plot: Path | None, *, json: bool) -> None:
    if plot:
        with needing_extra("plot", "--plot"):
            from gradmill_cli import plots, study_plots
        plots.check_destination(plot)
    with connect(url) as client:
        study = client.study(name)
        found = study.describe()
        if export:
            _export(study, export)
        if plot:
            study_plots.draw(found, *study.rows(), plot)
    if export != "-":
        print(as_json(found.model_dump(mode="json")) if json else _description(found))


def _cells(study: StudyReply) -> tuple[str, ...]:
    counts = f"{len(study.sizes):,}", f"{study.evaluations:,}"
    return f"{study.created_at:%Y-%m-%d}", *counts, _reward(study.best), study.name


def _reward(best: BestRow | None) -> str:
    if best is None:
        return "-"
    return f"{best.reward:.6g}" + (f" +/- {best.interval:.2g}" if best.interval else "")


def _description(study: StudyReply) -> str:
    ordered = [variable for variable, is_ordered in enumerate(study.ordered) if is_ordered]
    lines = {
        "name": study.name,
        "created": f"{study.created_at:%Y-%m-%d %H:%M} UTC",
        "reward": "deterministic" if study.deterministic else "noisy",
        "sizes": _values(study.sizes),
        "ordered": f"variables {_values(ordered)}" if ordered else "none",
        "evaluations": f"{study.evaluations:,} ({study.failed:,} failed)",
        "pending": f"{study.pending:,}",
        "best reward": _reward(study.best),
        "best sample": _values(study.best.sample) if study.best else "-",
    }
    return "\n".join(f"{label:<13}{text}" for label, text in lines.items())


def _values(values: list[int]) -> str:
    rest = f" ... ({len(values):,} in all: see --json)" if len(values) > _SHOWN_VALUES else ""
    return " ".join(map(str, values[:_SHOWN_VALUES])) + rest


def _export(study: Study, file: str) -> None:
    """CSV, or for a name that ends in .json a body that POST /v1/studies/{name}/rows takes."""
    samples, rewards = study.rows()

    def write(out: TextIO) -> None:
        if file.lower().endswith(".json"):
            print(as_json({"samples": samples, "rewards": rewards}), file=out)
            return
        table = csv.writer(out, lineterminator="\n")
        table.writerow([*(f"x{variable}" for variable in range(len(study.sizes))), "reward"])
        for sample, reward in zip(samples.tolist(), rewards.tolist(), strict=True):
            table.writerow([*sample, "" if math.isnan(reward) else reward])

    if file == "-":
        return write(sys.stdout)
    try:
        with Path(file).open("w", encoding="utf-8", newline="") as out:
            return write(out)
    except OSError as error:
        raise Failure(f"Cannot write {file}: {error.strerror}.") from None
