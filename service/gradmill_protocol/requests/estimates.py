"""The bodies of /v1/estimate, /v1/jobs, /v1/compare, /v1/ask and /v1/tell."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from gradmill_protocol.catalog.estimators import ESTIMATOR_OPTIONS
from gradmill_protocol.requests.common import Count, Index, OnMissingField, PolicyFields, Positive
from gradmill_protocol.wire import schemas
from gradmill_protocol.wire.fields import Model, Name, Numeric
from gradmill_protocol.wire.schemas import COMPONENT, WireLabels, WireTensor, WireWithNulls

EstimatorChoice = Annotated[Any, schemas.named_schema(ESTIMATOR_OPTIONS, "Estimator")]


class Factor(Model):
    variables: list[Index] = Field(
        min_length=1, fail_fast=True, description="Numbered in row-major order."
    )
    table: WireTensor = Field(description="One axis for each of `variables`.")


# pydantic would take far longer over thousands of factors than the engine does.
_UnreadFactor = Annotated[Any, WithJsonSchema({COMPONENT: "Factor"} | Factor.model_json_schema())]
# The strict form is read without a call to Python for each number.
_Variable = Annotated[int, Field(strict=True, ge=0, lt=2**53)] | Index


class TermsFields(Model):
    """The reward is a sum, and `rewards` is `[rows, terms]`."""

    count: Count | None = Field(default=None, description="By default, the length of `scopes`.")
    scopes: Annotated[list[list[_Variable] | None] | None, schemas.SCOPES] = Field(
        default=None,
        description="For each term, the variables that it depends on, or null if that is unknown.",
    )
    learn: bool = Field(
        default=True, description="With `run` or `state`: learn which variables move which terms."
    )


def _count_as_object(terms: object) -> object:
    if isinstance(terms, list):
        raise ValueError('Send the number of terms, or an object such as {"scopes": [[0, 1], [1]]}')
    return terms if isinstance(terms, dict) else {"count": terms}


_TERMS_SCHEMA = schemas.model_or_count(TermsFields, "Terms")
_Terms = Annotated[TermsFields | None, BeforeValidator(_count_as_object), _TERMS_SCHEMA]


class RewardTraits(Model):
    deterministic: bool = Field(
        default=False,
        description="The same row always earns the same reward, so repeats are shared.",
    )
    differentiable: bool = Field(
        default=False, description="It can answer `points` with `gradients`."
    )
    per_example: bool = Field(
        default=False,
        description="A problem's rows are scored on one random minibatch, and `rewards` is "
        "`[rows, examples]`. The error figures then include the choice of minibatch.",
    )
    seeded: bool = Field(
        default=False,
        description="Its noise comes from a seed. Each row then comes with one, in `seeds`.",
    )
    terms: _Terms = Field(default=None, description="A bare number stands for `count`.")
    on_missing: OnMissingField = Field(
        default="refuse",
        description="What a null or NaN reward means: an error, a dropped row, or this reward.",
    )


class Reward(RewardTraits):
    """Exactly one of `table`, `factors` and `url`."""

    table: WireTensor = Field(
        default=None,
        description="Shaped like `logits`, to be summed, or with one axis for each variable.",
    )
    joint: bool | None = Field(
        default=None, description="Whether `table` has one axis for each variable."
    )
    factors: Annotated[list[_UnreadFactor], Field(min_length=1)] | None = Field(
        default=None, description="A sum of tables, each over a few variables."
    )
    url: str | None = Field(
        default=None, max_length=8192, description="A callback to post rows to."
    )
    context: Any = Field(default=None, description="Any JSON, handed back in each call.")
    headers: dict[str, str] = Field(default_factory=dict, description="Sent with each call.")
    format: Annotated[Literal["json", "msgpack"], Name] = "json"
    max_rows: Count | None = Field(
        default=None, description="Rows in one call: 4,096, or for a job as suits its speed."
    )
    timeout_s: Positive | None = Field(
        default=None, description="Time for one call. By default, until the deadline."
    )
    concurrency: Annotated[int, Field(ge=1, le=256), Numeric] = Field(
        default=1, description="Calls in flight for this request."
    )


class SamplingFields(PolicyFields):
    logits: WireTensor = Field(description="The parameters of one problem, or of a batch.")
    batched: bool = Field(default=False, description="The first axis counts independent problems.")
    estimator: EstimatorChoice = "auto"
    samples: Index | None = Field(
        default=None,
        description="The most reward evaluations for each problem; usually 256. With `study`, "
        "it counts known rows too, and 0 gives a biased gradient from the stored rows alone.",
    )
    precision: Positive | None = Field(
        default=None,
        description="Stop once the error is under this share of the gradient's length, such as "
        "0.1. It needs `samples`, the most that may be spent.",
    )
    seed: Index | None = Field(default=None, description="Random unless given.")
    diagnostics: Annotated[Literal["full", "compact", "summary"], Name] = Field(
        default="full",
        description="`summary` leaves out `stderr` and `interval`. `compact` does so only when "
        "every problem is exact, so that they are 0.",
    )
    state: str | None = Field(
        default=None, description='"new", or the `state` of the previous reply.'
    )
    problem_ids: WireLabels = Field(
        default=None,
        description="With `batched`, and `run` or `state`: one label for each problem.",
    )
    study: str | None = Field(
        default=None,
        description="The name of a study, which keeps every evaluation and is created if need be.",
    )


class EstimateRequest(SamplingFields):
    reward: Reward


class CompareRequest(EstimateRequest):
    estimators: Annotated[list[EstimatorChoice], Field(min_length=1, max_length=64)] | None = Field(
        default=None, description="By default, every estimator that suits the request."
    )
    repeats: Annotated[int, Field(ge=2, le=10_000), Numeric] = Field(
        default=20, description="Independent estimates from each estimator."
    )
    smaller_samples: Annotated[list[Count], Field(max_length=8)] | None = Field(
        default=None, description="Budgets under `samples` at which to measure too, for a curve."
    )
    black_box: bool = Field(
        default=False,
        description="Rehearse on a table: the estimators see only its rewards, as of a callback.",
    )


class AskRequest(SamplingFields):
    reward: RewardTraits = RewardTraits()
    compact_samples: bool = Field(
        default=False, description="In msgpack, pack `samples` as bits or uint8 where they fit."
    )


class Answer(Model):
    rewards: WireWithNulls = Field(
        description="One number for each row (with `terms` or `per_example`, a list), or null "
        "where it failed."
    )
    gradients: WireWithNulls = Field(
        default=None, description="Shaped like `points`, when those were sent."
    )


class TellRequest(Answer):
    id: str = Field(min_length=1, max_length=256, description="The `id` of the ask.")
    rewards: WireWithNulls = Field(
        default=None,
        description="One for each row, or for each of `rows`. Leave it out to finish the ask now.",
    )
    rows: WireTensor = Field(default=None, description="Indices of the rows that this answers.")
    on_missing: OnMissingField | None = Field(default=None, description="In place of the ask's.")
