"""Request bodies as callers write them. `validation` turns these into work."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gradmill_protocol.catalog import ESTIMATOR_OPTIONS
from gradmill_protocol.fields import (
    Model,
    Name,
    Numeric,
    WireLabels,
    WireMask,
    WirePadded,
    WireTensor,
    named_schema,
)
from gradmill_protocol.options import BASELINE_OPTIONS, DISTRIBUTION_OPTIONS

LARGEST_SEED = 2**53 - 1
DEFAULT_SAMPLES = 256
DEFAULT_DEADLINE_S = 300.0
DEFAULT_JOB_DEADLINE_S = 86_400.0

Count = Annotated[int, Field(ge=1, le=LARGEST_SEED), Numeric]
Index = Annotated[int, Field(ge=0, le=LARGEST_SEED), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]
EstimatorChoice = Annotated[Any, named_schema(ESTIMATOR_OPTIONS)]


class Factor(Model):
    variables: list[Index] = Field(
        min_length=1, fail_fast=True, description="Numbered in row-major order."
    )
    table: WireTensor = Field(description="One axis for each of `variables`.")


class RewardTraits(Model):
    deterministic: bool = Field(
        default=False,
        description="The same row always earns the same reward, so repeats are shared.",
    )
    differentiable: bool = Field(
        default=False, description="It can answer `points` with `gradients`."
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
    factors: Annotated[list[Factor], Field(min_length=1, fail_fast=True)] | None = Field(
        default=None, description="A sum of tables, each over a few variables."
    )
    url: str | None = Field(
        default=None, max_length=8192, description="A callback to post rows to."
    )
    context: Any = Field(default=None, description="Any JSON, handed back in each call.")
    headers: dict[str, str] = Field(default_factory=dict, description="Sent with each call.")
    format: Annotated[Literal["json", "msgpack"], Name] = "json"
    max_rows: Count = Field(default=4096, description="Rows in one call.")
    timeout_s: Positive = Field(default=60.0, description="Time for one call.")
    concurrency: Annotated[int, Field(ge=1, le=256), Numeric] = Field(
        default=1, description="Calls in flight for this request."
    )


class PolicyFields(Model):
    distribution: Annotated[Any, named_schema(DISTRIBUTION_OPTIONS)] = "categorical"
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


class SamplingFields(PolicyFields):
    logits: WireTensor = Field(description="The parameters of one problem, or of a batch.")
    batched: bool = Field(default=False, description="The first axis counts independent problems.")
    estimator: EstimatorChoice = "auto"
    samples: Count | None = Field(
        default=None, description="The most reward evaluations for each problem; usually 256."
    )
    seed: Index | None = Field(default=None, description="Random unless given.")
    diagnostics: Annotated[Literal["full", "summary"], Name] = Field(
        default="full", description="`summary` leaves out `stderr` and `interval`."
    )
    state: str | None = Field(
        default=None, description='"new", or the `state` of the previous reply.'
    )
    problem_ids: WireLabels = Field(
        default=None, description="With `batched` and `state`: one label for each problem."
    )


class EstimateRequest(SamplingFields):
    reward: Reward


class AskRequest(SamplingFields):
    reward: RewardTraits = RewardTraits()


class CompareRequest(EstimateRequest):
    estimators: Annotated[list[EstimatorChoice], Field(min_length=1, max_length=64)] | None = Field(
        default=None, description="By default, every estimator that suits the request."
    )
    repeats: Annotated[int, Field(ge=2, le=10_000), Numeric] = Field(
        default=20, description="Independent estimates from each estimator."
    )


class Answer(Model):
    rewards: WireTensor = Field(description="One finite number for each row.")
    gradients: WireTensor = Field(
        default=None, description="Shaped like `points`, when those were sent."
    )


class TellRequest(Answer):
    id: str = Field(min_length=1, max_length=256, description="The `id` of the ask.")


class RolloutsRequest(PolicyFields):
    rewards: WirePadded = Field(description="[episodes], or [episodes, steps].")
    lengths: WireTensor = Field(default=None, description="[episodes]; later steps are padding.")
    groups: WireLabels = Field(
        default=None, description="[episodes] labels; baselines stay in a group."
    )
    gamma: Annotated[float, Field(ge=0, le=1), Numeric] = Field(
        default=1.0, description="The discount of the reward-to-go."
    )
    baseline: Annotated[Any, named_schema(BASELINE_OPTIONS)] = "rloo"
    logits: WirePadded = Field(default=None, description="One problem's logits for each step.")
    actions: WirePadded = Field(default=None, description="One sample for each step.")
    behavior_log_probs: WirePadded = Field(
        default=None,
        description="For logged actions: the log-probability that each had when played.",
    )
