"""`gradmill compare`. The server runs it as a background job, so a slow reward has a day."""

import sys
from contextlib import suppress
from pathlib import Path

from gradmill import Client, GradmillError, Job
from gradmill_cli.documents import aligned, as_json, connect, read_request
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.requests import CompareRequest
from gradmill_protocol.validation import read_compare
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.limits import NO_LIMITS
from gradmill_protocol.wire.replies import ComparedEstimator, CompareReply
from gradmill_protocol.work.estimates import Callback

# The smaller budgets of a plot. Together they add a third to the evaluations.
_BUDGET_DIVISORS = (4, 16, 64)
_HEADINGS = ("estimator", "unbiased", "mse", "variance", "bias", "evaluations", "seconds")
_REASONS_TO_SKIP = {
    "unsuitable_estimator": "Not for this distribution or reward",
    "too_few_samples": "Need more samples",
    "limit_exceeded": "Over a limit of the server",
}


def compare(
    file: str, url: str | None, plot: Path | None, resume: str | None, black_box: bool, json: bool
) -> None:
    if plot:
        from gradmill_cli import plots

        # Before the evaluations, which may be expensive.
        plots.check_destination(plot)
    document = read_request(file, CompareRequest)
    if black_box:
        document["black_box"] = True
    if plot and document.get("smaller_samples") is None:
        samples = read_compare(document, NO_LIMITS, background=True).estimate.samples
        document["smaller_samples"] = [samples // d for d in _BUDGET_DIVISORS if samples >= 2 * d]
    work = read_compare(document, NO_LIMITS, background=True)
    if isinstance(work.estimate.reward, Callback) and not resume:
        cost = f"This calls back for up to {work.most_evaluations():,} evaluations."
        print(cost, file=sys.stderr if json else sys.stdout, flush=True)
    with connect(url) as client:
        job = client.job(resume) if resume else client.submit_compare(**document)
        # It may have ended well after the command lost touch with it.
        reply = _wait(client, client.resume(job) if resume and job.status != "succeeded" else job)
    print(as_json(reply.model_dump()) if json else _table(reply, work.repeats))
    for code, reason in _REASONS_TO_SKIP.items():
        if names := [skipped.estimator for skipped in reply.skipped if skipped.code == code]:
            print(f"{reason}: {', '.join(names)}.", file=sys.stderr)
    if plot:
        labels = list(map(_label, reply.results))
        curves = [
            [result, *(other for other in reply.smaller if _label(other) == label)]
            for result, label in zip(reply.results, labels, strict=True)
        ]
        subtitle = f"{Path(file).name}, {work.repeats:,} repeats a point"
        plots.draw_comparison(curves, labels, plot, subtitle)


def _wait(client: Client, job: Job) -> CompareReply:
    hint = f"To go on without paying for the same evaluations again, add --resume {job.id}"
    try:
        return client.wait_compare(job, progress=sys.stderr.isatty())
    except GradmillError as error:
        if error.status in (None, 502, 503, 504):
            raise Failure(f"{error.detail} [{error.code}] {hint}") from None
        raise
    except KeyboardInterrupt:
        with suppress(GradmillError):
            client.cancel(job)
            print(f"Cancelled. {hint}", file=sys.stderr)
        raise


def _table(reply: CompareReply, repeats: int) -> str:
    best = reply.results[0]
    text = f"Best first, at {best.samples:,} samples, {repeats:,} repeats, seed {reply.seed}:\n\n"
    text += aligned([_HEADINGS, *map(_cells, reply.results)], names=0)
    if best.mse is None:
        text += "\n\nThere is no exact gradient to compare with, so biased estimators are last."
    return text


def _cells(result: ComparedEstimator) -> tuple[str, ...]:
    errors = (result.mse, result.variance, result.bias)
    return (
        _label(result),
        "yes" if result.unbiased else "no",
        *("-" if error is None else f"{error:.2e}" if error else "0" for error in errors),
        f"{result.evaluations:,.0f}",
        f"{result.seconds:.4f}",
    )


def _label(result: ComparedEstimator) -> str:
    """The name, with any options that are not the defaults."""
    entry = CATALOG.get(result.estimator)
    defaults = entry.describe()["options"] if entry else {}
    changed = [f"{name}={v}" for name, v in result.options.items() if v != defaults.get(name)]
    return f"{result.estimator}({', '.join(changed)})" if changed else result.estimator
