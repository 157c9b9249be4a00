"""`gradmill compare`. It sends one request for each estimator, so that it can show progress."""

import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gradmill import Client, InvalidRequest
from gradmill_cli import documents
from gradmill_cli.failures import needing_extra
from gradmill_cli.table import format_table
from gradmill_protocol.catalog.estimators import CATALOG, ESTIMATOR_OPTIONS
from gradmill_protocol.requests.common import LARGEST_SEED
from gradmill_protocol.requests.compare import CompareRequest
from gradmill_protocol.requests.estimates import DEFAULT_SAMPLES
from gradmill_protocol.validation import read_compare
from gradmill_protocol.wire.errors import GradmillError
from gradmill_protocol.wire.fields import canonical, parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.replies import ComparedEstimator, CompareReply

# The smaller budgets of a plot. Together they add a third to the evaluations.
_BUDGET_DIVISORS = (4, 16, 64)
_REASONS_TO_SKIP = {
    "unsuitable_estimator": "Not for this distribution or reward",
    "too_few_samples": "Need more samples",
    "limit_exceeded": "Over a limit of the server",
}


@dataclass
class _Findings:
    curves: list[list[ComparedEstimator]] = field(default_factory=list)
    """For each estimator, its results from the full budget down."""
    skipped: list[tuple[str, InvalidRequest]] = field(default_factory=list)


def compare(file: str, url: str | None, plot: Path | None, *, as_json: bool) -> None:
    if plot:
        with needing_extra("plot", "--plot"):
            from gradmill_cli import plots
        # Before the evaluations, which may be dear.
        plots.check_destination(plot)
    document, request = documents.read_request(file, CompareRequest)
    for index, choice in enumerate(request.estimators or ()):
        parse_named(choice, ESTIMATOR_OPTIONS, f"estimators[{index}]")
    samples = request.samples or _default_samples(document)
    budgets = [samples]
    if plot:
        budgets += [samples // divisor for divisor in _BUDGET_DIVISORS if samples >= 2 * divisor]
    seed = secrets.randbelow(LARGEST_SEED + 1) if request.seed is None else request.seed
    with documents.connect(url) as client:
        findings = _measure(client, document | {"seed": seed}, request, budgets)
    curves = sorted(findings.curves, key=lambda curve: _rank(curve[0]))
    reply = CompareReply(results=[curve[0] for curve in curves], seed=seed)
    conditions = f"{samples:,} samples, {request.repeats:,} repeats, seed {seed}"
    if as_json:
        print(documents.as_json(reply.model_dump()))
    else:
        print(f"Best first, at {conditions}:\n\n{format_table(reply.results)}")
    for code, reason in _REASONS_TO_SKIP.items():
        if names := [name for name, refusal in findings.skipped if refusal.code == code]:
            print(f"{reason}: {', '.join(names)}.", file=sys.stderr)
    if plot:
        plots.draw(curves, plot, f"{Path(file).name}, {request.repeats:,} repeats a point")


def _default_samples(document: dict[str, Any]) -> int:
    """The one budget that the API would give all the estimators, if it were sent them together."""
    try:
        return read_compare(document, Limits()).estimate.samples
    except GradmillError:
        # The server, whose limits may be higher, will say whether the request is at fault.
        return DEFAULT_SAMPLES


def _measure(
    client: Client, document: dict[str, Any], request: CompareRequest, budgets: list[int]
) -> _Findings:
    choices = request.estimators or _every_choice(client, request.estimator)
    findings = _Findings()
    progress = tqdm(choices, unit="estimator", leave=False, disable=None, mininterval=0)
    for choice in progress:
        progress.set_description(_name_of(choice))
        curve: list[ComparedEstimator] = []
        try:
            for samples in budgets:
                alone = document | {"estimators": [choice], "samples": samples}
                curve += CompareReply.model_validate(client.send("/v1/compare", alone)).results
        except InvalidRequest as refusal:
            if not curve and (request.estimators or refusal.code not in _REASONS_TO_SKIP):
                raise
            if not curve:
                findings.skipped.append((_name_of(choice), refusal))
        if curve:
            findings.curves.append(curve)
    if not findings.curves:
        raise findings.skipped[0][1]
    return findings


def _every_choice(client: Client, own: Any) -> list[Any]:
    """The server's estimators of expected reward. The file's own keeps its options."""
    others = {name for name, entry in CATALOG.items() if entry.other_objective}
    names = [info.name for info in client.estimators() if info.name not in others]
    return [own if name == _name_of(own) else name for name in names]


def _name_of(choice: Any) -> str:
    return str(canonical(choice.get("name") if isinstance(choice, dict) else choice))


def _rank(result: ComparedEstimator) -> tuple[bool, bool, float]:
    """The order of /v1/compare."""
    if result.mse is None:
        return True, not result.unbiased, result.variance
    return False, False, result.mse
