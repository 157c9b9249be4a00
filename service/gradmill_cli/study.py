"""`gradmill study`: a key's studies, one of them, its rows, or its picture."""

import csv
import re
import sys
from pathlib import Path

from gradmill import Client, GradmillError, Study
from gradmill_cli import documents
from gradmill_cli.documents import aligned, as_json, connect, separator_of, write_text
from gradmill_cli.study_tables import read_table, write_table
from gradmill_protocol.requests import StudyRowsRequest
from gradmill_protocol.studies.variables import Variable, variable_of
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.study_replies import BestRow, StudyReply

_HEADINGS = ("created", "variables", "evaluations", "best", "name")
_SHOWN_VALUES = 200


def study(
    name: str | None,
    url: str | None,
    source: str | None,
    export: str | None,
    plot: Path | None,
    hand_over: bool,
    json: bool,
) -> None:
    if name is None and (source or export or plot):
        raise Failure("--import, --export and --plot need a study's NAME.")
    if hand_over:
        if name is not None or url:
            raise Failure("--hand-over moves all of a key's studies, and takes no NAME or --url.")
        from gradmill_cli import handover

        handover.hand_over()
        return
    if plot:
        from gradmill_cli import plots

        plots.check_destination(plot)
    with connect(url) as client:
        if name is None:
            _list(client, json)
            return
        opened = client.study(name)
        if source:
            _import(opened, source)
        found = opened.describe()
        if export:
            _export(opened, export)
        if plot:
            plots.draw_study(found, _variables_of(opened), *opened.rows(), plot)
    if export != "-":
        print(as_json(found.model_dump(mode="json")) if json else _description(found))


def _list(client: Client, json: bool) -> None:
    # A stored name may start with a space, which only a byte-order mark before it preserves.
    found = [client.study(f"\ufeff{summary.name}").describe() for summary in client.studies()]
    if json:
        print(as_json([study.model_dump(mode="json") for study in found]))
    elif found:
        print(aligned([_HEADINGS, *map(_cells, found)], names=4))
    else:
        print("This key has no studies.")


def _cells(study: StudyReply) -> tuple[str, ...]:
    counts = f"{len(study.sizes):,}", f"{study.evaluations:,}"
    return f"{study.created_at:%Y-%m-%d}", *counts, _reward(study.best), study.name


def _reward(best: BestRow | None) -> str:
    if best is None:
        return "-"
    return f"{best.reward:.6g}" + (f" +/- {best.interval:.2g}" if best.interval else "")


def _description(study: StudyReply) -> str:
    ordered = [variable for variable, is_ordered in enumerate(study.ordered) if is_ordered]
    kind = "deterministic" if study.deterministic else "noisy"
    lines = {
        "name": study.name,
        "created": f"{study.created_at:%Y-%m-%d %H:%M} UTC",
        "reward": f"{kind}, minimised" if study.minimize else kind,
        "sizes": _values(study.sizes),
        "ordered": f"variables {_values(ordered)}" if ordered else "none",
        "evaluations": f"{study.evaluations:,} ({study.failed:,} failed)",
        "pending": f"{study.pending:,}",
        "best reward": _reward(study.best),
        "best sample": _values(study.best.sample) if study.best else "-",
    }
    if study.variables:
        del lines["sizes"], lines["ordered"], lines["best sample"]
        best = (study.best and study.best.settings) or {}
        shown = (
            f"{v.name} = {best.get(v.name, '-')!r}  (takes {v.allowed})"
            for v in _variables_of(study)
        )
        lines["settings"] = f"\n{'':<13}".join(shown)
    return "\n".join(f"{label:<13}{text}" for label, text in lines.items())


def _values(values: list[int]) -> str:
    rest = f" ... ({len(values):,} in all: see --json)" if len(values) > _SHOWN_VALUES else ""
    return " ".join(map(str, values[:_SHOWN_VALUES])) + rest


def _import(study: Study, file: str) -> None:
    """In one request, so that a file that is refused adds no row."""
    before, lines = study.describe(), list[int]()
    if separator_of(file) is None:
        document = documents.read_request(file, StudyRowsRequest)
        rows, rewards = document.get("settings", document.get("samples")), document["rewards"]
    else:
        data = documents.read_bytes(file)
        try:
            rows, rewards, lines = read_table(data.decode("utf-8-sig"), _variables_of(study))
        except UnicodeError:
            raise Failure(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except (Failure, csv.Error) as fault:
            raise Failure(f"{file}: {fault}") from None
        rows = rows if study.variables else [list(row.values()) for row in rows]
    try:
        # In a noisy study a reward would otherwise replace a failure earlier in the file.
        after = study.add(rows, rewards, replace=not before.evaluations)
    except GradmillError as error:
        row = re.match(r"rewards\[(\d+)\]", error.detail)
        place = f"Line {lines[int(row[1])]}: " if row and lines else ""
        raise Failure(f"{file}: {place}{error.detail} [{error.code}]") from None
    print(f"Added {after.evaluations - before.evaluations:,} new rows.", file=sys.stderr)


def _export(study: Study, file: str) -> None:
    separator, (rows, rewards) = separator_of(file), study.rows()
    if separator is None:
        form = "settings" if study.variables else "samples"
        text = as_json({form: rows, "rewards": rewards}) + "\n"
    else:
        values = map(dict.values, rows) if study.variables else rows.tolist()
        text = write_table(_variables_of(study), values, rewards.tolist(), separator)
    write_text(file, text)


def _variables_of(study: Study | StudyReply) -> list[Variable]:
    """Those of a study without names are called x0, x1 and so on."""
    if study.variables:
        return [variable_of(variable.model_dump()) for variable in study.variables]
    each = enumerate(zip(study.sizes, study.ordered, strict=True))
    return [Variable(f"x{at}", tuple(range(size)), ordered) for at, (size, ordered) in each]
