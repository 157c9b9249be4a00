"""Reply bodies: the schemas of the OpenAPI document, and the SDK's typed results.

The server writes plain dicts of these shapes. Read back, tensors are numpy arrays in which an
undefined entry is NaN, and an undefined scalar is None.
"""

import reprlib
from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, model_validator

from gradmill_protocol.wire import schemas
from gradmill_protocol.wire.tensors import Array, unpack_reply_tensor


def _to_array(value: Any) -> Array:
    if isinstance(value, dict):
        if "dtype" not in value:
            return _to_array(value["data"]).reshape(value["shape"])
        return unpack_reply_tensor(value)
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype == object else array


def _to_scalar_or_array(value: Any) -> Any:
    return _to_array(value) if isinstance(value, list | dict | np.ndarray) else value


def _to_lists(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


_AS_LISTS = PlainSerializer(_to_lists, when_used="json")

Tensor = Annotated[Array, PlainValidator(_to_array), _AS_LISTS, schemas.TENSOR]
Errors = Annotated[Array, PlainValidator(_to_array), _AS_LISTS, schemas.TENSOR_WITH_NULLS]
PerProblem = Annotated[Any, PlainValidator(_to_scalar_or_array), _AS_LISTS, schemas.PER_PROBLEM]
PerProblemOrNull = Annotated[PerProblem, schemas.PER_PROBLEM_OR_NULL]
Status = Literal["exact", "ok", "unresolved"]
_STATUSES = schemas.one_or_list({"type": "string", "enum": list(get_args(Status))})
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class _Abridger(reprlib.Repr):
    def repr_ndarray(self, array: Array, level: int) -> str:
        return repr(array) if array.size <= 12 else f"<{array.dtype} array of shape {array.shape}>"

    def repr_instance(self, value: object, level: int) -> str:
        return repr(value)


class _ShortRepr(BaseModel):
    def __repr__(self) -> str:
        fields = (f"{name}={_Abridger().repr(value)}" for name, value in self if value is not None)
        return f"{type(self).__name__}({', '.join(fields)})"

    __str__ = __repr__


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable, for programs.")
    detail: str = Field(description="The field, the place and the hint, for people.")
    job: str | None = Field(
        default=None, description="With a 5xx status after some answers: the id to resume."
    )


class RunSummary(BaseModel):
    """How a training run is going."""

    name: str
    steps: int
    evaluations: int
    status: Literal["starting", "settled", "no_signal", "improving", "worsening", "flat"]
    advice: str = Field(description="What the status means, and what to try.")
    expected_reward: float | None = Field(description="Over the batch and the last few steps.")
    entropy: float | None = Field(description="The policy's, in nats for each variable.")
    signal: float | None = Field(description="As `snr`, but pooled over problems and recent steps.")
    created_at: datetime
    updated_at: datetime


class _StepReply(BaseModel):
    run: RunSummary | None = Field(default=None, description="With `run`: how it is going.")

    def scalars(self) -> dict[str, float]:
        """Its finite figures, averaged over the batch, as TensorBoard or W&B take them."""
        fields = dict(self)
        figures = {name: fields.get(name) for name in ("expected_reward", "objective")}
        figures |= {k: v for k, v in fields["diagnostics"] if k not in ("stderr", "interval")}
        figures |= {f"run/{name}": value for name, value in self.run or ()}
        if (terms := fields.get("expected_terms")) is not None:
            figures |= {f"terms/{at}": term for at, term in enumerate(terms.T)}
        arrays = ((name, np.asarray(value)) for name, value in figures.items())
        finite = ((name, a[np.isfinite(a)]) for name, a in arrays if a.dtype.kind in "iuf")
        return {name: float((a / np.float64(a.size)).sum()) for name, a in finite if a.size}


class Diagnostics(_ShortRepr):
    """The first five hold one value for each problem: a scalar, or a vector when `batched`."""

    status: Annotated[Status | list[Status], _STATUSES]
    evaluations: PerProblem = Field(description="Reward evaluations spent.")
    variance: PerProblemOrNull = Field(description="Of the gradient, summed over its entries.")
    snr: PerProblemOrNull = Field(
        description="Squared length, less noise, over the variance that the intervals imply. It is "
        "no verdict on training: a run's `status` is."
    )
    expected_reward_interval: PerProblemOrNull = Field(
        default=None, description="Half-width of the 95% interval of `expected_reward`."
    )
    details: dict[str, Any] = Field(description="What is particular to the estimator.")
    missing: PerProblem = Field(default=0, description="Rows that got no reward.")
    precision: PerProblemOrNull = Field(
        default=None, description="With `precision`: what was reached, on the same scale."
    )
    stderr: Errors | None = Field(default=None, description="The standard error of each entry.")
    interval: Errors | None = Field(
        default=None, description="Half-width of each entry's 95% interval."
    )


class EstimateReply(_ShortRepr, _StepReply):
    gradient: Tensor = Field(description="d E[reward] / d logits, shaped like `logits`.")
    expected_reward: PerProblem
    expected_terms: Errors | None = Field(
        default=None, description="With `terms`: each term's mean, for each problem."
    )
    estimator: str = Field(description="The estimator that ran.")
    unbiased: bool = Field(description="Whether its mean is the true gradient.")
    seed: int
    diagnostics: Diagnostics
    state: str | None = Field(default=None, description="Send it with the next step.")
    weights: Tensor | None = Field(
        default=None,
        description="With dropped rows or `precision`: the final weights of all rows, in order.",
    )

    @model_validator(mode="after")
    def _restore_zeros(self) -> Self:
        """An exact reply may leave out its errors. Broadcast, they take no memory."""
        figures = self.diagnostics
        statuses = [figures.status] if isinstance(figures.status, str) else figures.status
        if figures.stderr is None and all(status == "exact" for status in statuses):
            zero = np.zeros((), self.gradient.dtype)
            figures.stderr = figures.interval = np.broadcast_to(zero, self.gradient.shape)
        return self


class RewardCall(BaseModel):
    """Rows that need a reward: what a callback receives."""

    id: str
    context: Any = None
    problems: Tensor = Field(description="The batch index of each row.")
    samples: Tensor | None = Field(default=None, description="One sample for each row.")
    points: Tensor | None = Field(
        default=None, description="In place of `samples`, when gradients are due."
    )
    weights: Tensor | None = Field(
        description="Weight x reward sums to a problem's expected reward. Null in a deterministic "
        "study, whose known rows are left out."
    )
    seeds: Tensor | None = Field(
        default=None, description="With `seeded`: for each row, the seed to simulate it with."
    )
    minibatch_seeds: Tensor | None = Field(
        default=None,
        description="With `per_example`: for each problem, a seed for drawing its minibatch.",
    )
    categories: int | None = Field(
        default=None, description="Where `points` might have come: the length of their last axis."
    )
    sizes: list[int] | None = Field(default=None, description="With `categories`: the request's.")


class AskReply(RewardCall):
    expires_at: datetime
    seed: int | None = Field(default=None, description="The seed that drew these rows.")


class TellProgress(BaseModel):
    """What a tell gets while there is no gradient yet: `missing`, or else `ask`."""

    id: str = Field(description="The ask to tell next.")
    missing: int | None = Field(default=None, description="Rows that have not been told.")
    ask: AskReply | None = Field(default=None, description="With `precision`: the next round.")


class AskSummary(BaseModel):
    id: str
    rows: int
    created_at: datetime
    expires_at: datetime


class Paged(BaseModel):
    next: str | None = Field(description="The `cursor` of the next page, or null after the last.")


class AsksPage(Paged):
    asks: list[AskSummary]


class RolloutDiagnostics(BaseModel):
    return_variance: float | None
    advantage_variance: float | None
    no_signal_share: float = Field(description="The share of groups whose returns are all equal.")
    effective_sample_size: float | None
    expected_return: float | None = Field(description="Undiscounted, under `logits`.")
    expected_return_interval: float | None = Field(description="Half-width of its 95% interval.")
    mean_weight: float | None = Field(description="Of the episodes' importance weights.")
    missing: int = Field(description="Episodes with a null reward.")


class RolloutsReply(_StepReply):
    advantages: Tensor = Field(description="One for each episode, or for each step.")
    returns: Tensor = Field(description="The critic's targets, shaped like `advantages`.")
    gradient: Tensor | None = Field(
        default=None, description="Shaped like `logits`, when those were sent."
    )
    log_probs: Tensor | None = Field(default=None, description="Of each action, under `logits`.")
    unbiased: bool
    diagnostics: RolloutDiagnostics


class PpoDiagnostics(BaseModel):
    """Means over the live steps."""

    clip_fraction: float = Field(description="The share of ratios outside the clip's range.")
    approx_kl: float | None = Field(description="Of ratio - 1 - log ratio.")
    entropy: float | None = Field(description="Null where it has no closed form.")
    kl: float | None = Field(description="Null without `reference_logits` or a closed form.")


class PpoReply(_StepReply):
    gradient: Tensor = Field(description="d objective / d logits, shaped like `logits`.")
    objective: float
    log_probs: Tensor = Field(description="Of each action, under `logits`.")
    diagnostics: PpoDiagnostics


class ComparedEstimator(BaseModel):
    """Figures of one estimate, summed over its entries and averaged over the problems."""

    estimator: str
    options: dict[str, Any]
    samples: int
    unbiased: bool
    variance: float
    bias: float | None = Field(description="Length of the mean error, corrected for noise.")
    mse: float | None
    evaluations: float
    seconds: float


class SkippedEstimator(BaseModel):
    estimator: str
    code: str = Field(description="That of the error which naming it would get.")


class CompareReply(BaseModel):
    results: list[ComparedEstimator] = Field(description="Best first.")
    smaller: list[ComparedEstimator] = Field(description="At each of `smaller_samples`.")
    skipped: list[SkippedEstimator] = Field(description="Those that cannot run on this request.")
    seed: int


class JobReply(BaseModel):
    id: str
    status: JobStatus
    durable: bool = Field(description="Whether the job outlives the API process.")
    progress: float = Field(default=0.0, ge=0, le=1)
    result: EstimateReply | None = None
    comparison: CompareReply | None = Field(default=None, description="The result of a comparison.")
    created_at: datetime | None = Field(default=None, description="Given in lists.")
    error: Problem | None = None


class JobsPage(Paged):
    jobs: list[JobReply] = Field(description="Without their results and errors.")


class EstimatorInfo(BaseModel):
    name: str
    unbiased: bool
    needs_gradients: list[str] = Field(description="The distributions for which it does.")
    distributions: list[str]
    options: dict[str, Any] = Field(description="Each option, with its default.")
    paper: str | None


class CallbackSecretReply(BaseModel):
    secret: str


class EstimatorsReply(BaseModel):
    estimators: list[EstimatorInfo]


class RunReply(RunSummary):
    scopes: list[list[int]] | None = Field(
        default=None, description="With terms: those that it has learned, as a request takes them."
    )


class RunsPage(Paged):
    runs: list[RunSummary]


class RunStep(BaseModel):
    """Means over a step's batch, or over several old steps. What is unknown is null."""

    step: int = Field(description="Its number, from 1. Of merged steps, the last one's.")
    steps: int = Field(description="How many it stands for.")
    evaluations: int = Field(description="The run's, up to and including this step.")
    expected_reward: float | None = None
    expected_reward_interval: float | None = None
    entropy: float | None = None
    entropy_share: float | None = Field(default=None, description="Of the most that it could be.")
    spread: float | None = Field(default=None, description="Of reals. A normal's is its deviation.")
    signal: float | None = None
    squared_length: float | None = Field(default=None, description="Of gradients with `variance`.")
    variance: float | None = None
    no_signal_share: float | None = Field(default=None, description="Problems with equal rewards.")
    updates: float | None = Field(default=None, description="PPO minibatches.")
    objective: float | None = None
    clip_fraction: float | None = None
    approx_kl: float | None = None
    kl: float | None = None
    expected_terms: list[float] | None = Field(default=None, description="The first 100.")


class RunStepsPage(Paged):
    steps: list[RunStep]
