"""Request bodies as callers write them. `validation` turns these into work."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from gradmill_protocol.catalog.estimators import ESTIMATOR_OPTIONS
from gradmill_protocol.catalog.options import BASELINE_OPTIONS, DISTRIBUTION_OPTIONS
from gradmill_protocol.wire import schemas
from gradmill_protocol.wire.fields import Model, Name, Numeric, canonical
from gradmill_protocol.wire.limits import MOST_SUGGESTIONS
from gradmill_protocol.wire.schemas import (
    WireLabels,
    WireMask,
    WirePadded,
    WireTensor,
    WireWithNulls,
)
from gradmill_protocol.wire.tensors import LARGEST_VALUE
from gradmill_protocol.work.estimates import OnMissing

LARGEST_SEED = 2**53 - 1
LONGEST_NAME = 128

Count = Annotated[int, Field(ge=1, le=LARGEST_SEED), Numeric]
Index = Annotated[int, Field(ge=0, le=LARGEST_SEED), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]
_Distribution = Annotated[Any, schemas.named_schema(DISTRIBUTION_OPTIONS, "Distribution")]
_Estimator = Annotated[Any, schemas.named_schema(ESTIMATOR_OPTIONS, "Estimator")]
_Coefficient = Annotated[float, Field(ge=0, le=LARGEST_VALUE), Numeric]
_Number = Annotated[float, Field(ge=-LARGEST_VALUE, le=LARGEST_VALUE), Numeric]


def _read_on_missing(value: object) -> OnMissing:
    match canonical(value):
        case "refuse" | "drop" as word:
            return "drop" if word == "drop" else "refuse"
        case int() | float() as reward if type(reward) is not bool and abs(reward) <= LARGEST_VALUE:
            return float(reward)
    raise ValueError('Send "refuse", "drop", or the finite reward that a failure earns')


OnMissingField = Annotated[OnMissing, PlainValidator(_read_on_missing), schemas.ON_MISSING]


class PolicyFields(Model):
    distribution: _Distribution = "categorical"
    action_mask: WireMask = Field(
        default=None, description="Shaped like `logits`; true is allowed."
    )
    sizes: Annotated[list[Count], Field(min_length=1, fail_fast=True)] | None = Field(
        default=None,
        description="Categorical variables of different sizes, end to end on the last axis.",
    )
    temperature: Positive = Field(default=1.0, description="Samples follow `logits / temperature`.")
    deadline_s: Positive | None = Field(
        default=None, description="Seconds until the work stops: 300, or a day for a job."
    )
    run: str | None = Field(
        default=None,
        description="Files this step under a training run, which is created if need be.",
    )


class Factor(Model):
    variables: list[Index] = Field(
        min_length=1, fail_fast=True, description="Numbered in row-major order."
    )
    table: WireTensor = Field(description="One axis for each of `variables`.")


# pydantic would take far longer over thousands of factors than the engine does.
_UnreadFactor = Annotated[Any, schemas.component(Factor, "Factor")]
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


_TERMS_SCHEMA = schemas.component(TermsFields, "Terms", {"type": "integer"})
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
    estimator: _Estimator = "auto"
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
    estimators: Annotated[list[_Estimator], Field(min_length=1, max_length=64)] | None = Field(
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


class StepFields(PolicyFields):
    mask: WireMask = Field(default=None, description="For each step; a false one is cut out.")
    normalize: bool = Field(
        default=False, description="Give the advantages mean 0 and standard deviation 1."
    )


class RolloutsRequest(StepFields):
    rewards: WirePadded = Field(description="[episodes], or [rows, steps].")
    time_major: bool = Field(default=False, description="Per-step tensors are [steps, rows, ...].")
    lengths: WireTensor = Field(default=None, description="[rows]; later steps are padding.")
    terminated: WireMask = Field(default=None, description="This step ended an episode for good.")
    truncated: WireMask = Field(default=None, description="This step cut an episode short.")
    episode_starts: WireMask = Field(default=None, description="This step began an episode.")
    last_dones: WireMask = Field(
        default=None, description="[rows], with `episode_starts`: the last step ended an episode."
    )
    groups: WireLabels = Field(
        default=None, description="[rows] labels; baselines stay in a group."
    )
    gamma: Annotated[float, Field(ge=0, le=1), Numeric] = Field(
        default=1.0, description="The discount of the reward-to-go."
    )
    baseline: Annotated[Any, schemas.named_schema(BASELINE_OPTIONS, "Baseline")] = "rloo"
    on_missing: OnMissingField = Field(default="refuse", description="What a null reward means.")
    logits: WirePadded = Field(default=None, description="One problem's logits for each step.")
    actions: WirePadded = Field(default=None, description="One sample for each step.")
    behavior_log_probs: WirePadded = Field(
        default=None,
        description="For logged actions: the log-probability that each had when played.",
    )
    max_weight: Positive | None = Field(
        default=None, description="Caps importance weights. For `vtrace` it is 1 unless sent."
    )


class PpoRequest(StepFields):
    logits: WirePadded = Field(description="One problem's logits for each step.")
    actions: WirePadded = Field(description="One sample for each step.")
    advantages: WirePadded = Field(description="[steps].")
    old_log_probs: WirePadded = Field(
        default=None, description="[steps], as when they were played. Without it, each ratio is 1."
    )
    clip: _Coefficient = Field(default=0.2, description="How far a ratio may move from 1.")
    clip_high: _Coefficient | None = Field(
        default=None, description="How far a ratio may rise above 1, where that is not `clip`."
    )
    entropy: _Number = Field(default=0.0, description="The weight of the entropy bonus.")
    kl: _Coefficient = Field(default=0.0, description="The weight of KL(policy || reference).")
    reference_logits: WirePadded = Field(default=None, description="Shaped like `logits`.")


class VariableRequest(Model):
    """A name, and either `values` or a range from `low` to `high`."""

    name: str = Field(min_length=1, max_length=LONGEST_NAME)
    values: Annotated[list[schemas.WireSetting], Field(min_length=1)] | None = Field(
        default=None, description="Numbers, text or booleans."
    )
    ordered: bool | None = Field(default=None, description="Neighbouring `values` are alike.")
    low: _Number | None = None
    high: _Number | None = None
    log: bool | None = Field(default=None, description="Search the range on a log scale.")
    step: Positive | None = Field(default=None, description="Search `low`, `low + step` and so on.")


class StudyRequest(Model):
    """Send `variables` or `sizes`."""

    variables: Annotated[list[VariableRequest], Field(min_length=1, fail_fast=True)] | None = None
    sizes: Annotated[list[Count], Field(min_length=1, fail_fast=True)] | None = Field(
        default=None, description="For variables without names: each one's number of values."
    )
    ordered: Annotated[list[bool], Field(fail_fast=True)] | None = Field(
        default=None, description="For each of `sizes`, whether neighbouring values are alike."
    )
    deterministic: bool = Field(
        default=False, description="The same sample always earns the same reward."
    )
    minimize: bool = Field(default=False, description="A lower reward is better.")


class ReleaseRequest(Model):
    """Send `samples` or `settings`. With neither, all pending rows are released."""

    samples: WireTensor | None = Field(
        default=None, description="`[rows, variables]`, each value counted from 0."
    )
    settings: Annotated[Any, schemas.SETTINGS_OF_ROWS] = Field(
        default=None, description="For each row, an object with every variable's value by name."
    )


class StudyRowsRequest(ReleaseRequest):
    """Send `samples` or `settings`."""

    rewards: WireWithNulls = Field(description="One for each row; `null` marks a failure.")
    replace: bool = Field(
        default=False, description="These rewards replace what is stored for the same rows."
    )


class SuggestRequest(Model):
    count: Annotated[int, Field(ge=1, le=MOST_SUGGESTIONS), Numeric] = 1
    seed: Index | None = Field(default=None, description="Random unless given.")
    remaining: Index | None = Field(
        default=None,
        description="How many rows you will ask for after these, if you know. "
        "The search then ends on its best guesses, and explores until then.",
    )
    total: Index | None = Field(
        default=None,
        description="Suggest no row that would take the study's evaluations and pending rows past "
        "this, so that several callers share one budget.",
    )
    patience_s: Positive | None = Field(
        default=None, description="A row that has been pending this long is left out of `total`."
    )
