"""`gradmill run`: a key's training runs, one of them, or its steps."""

from gradmill import RunSummary
from gradmill_cli.documents import aligned, as_json, connect, separator_of, write_text
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.replies import RunStep

_SHOWN = ("status", "steps", "evaluations", "expected_reward", "entropy", "signal", "name")


def run(name: str | None, url: str | None, export: str | None, json: bool) -> None:
    if name is None and export:
        raise Failure("--export needs a run's NAME.")
    with connect(url) as client:
        if name is None:
            _list(client.runs(), json)
            return
        found = client.run(name)
        if export:
            write_text(export, _as_text(client.run_steps(name), separator_of(export)))
    lines = (f"{field:<17}{_cell(found, field)}" for field in RunSummary.model_fields)
    if export != "-":
        print(as_json(found.model_dump(mode="json")) if json else "\n".join(lines))


def _list(runs: list[RunSummary], json: bool) -> None:
    if json:
        print(as_json([run.model_dump(mode="json") for run in runs]))
    elif runs:
        print(aligned([_SHOWN, *([_cell(run, name) for name in _SHOWN] for run in runs)], names=6))
    else:
        print('This key has no runs. Send "run": NAME with a step.')


def _cell(run: RunSummary, field: str) -> str:
    value = getattr(run, field)
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _as_text(steps: list[RunStep], separator: str | None) -> str:
    rows = [step.model_dump() for step in steps]
    if separator is None:
        return as_json({"steps": rows}) + "\n"
    for row in rows:
        row |= {f"term_{at}": term for at, term in enumerate(row.pop("expected_terms") or ())}
    names = list(max(rows, key=len, default=RunStep.model_fields))
    cells = (["" if row.get(name) is None else str(row[name]) for name in names] for row in rows)
    return "".join(separator.join(line) + "\n" for line in (names, *cells))
