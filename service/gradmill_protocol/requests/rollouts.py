"""The bodies of /v1/rollouts and /v1/ppo."""

from typing import Annotated, Any

from pydantic import Field

from gradmill_protocol.catalog.options import BASELINE_OPTIONS
from gradmill_protocol.requests.common import OnMissingField, PolicyFields, Positive
from gradmill_protocol.wire.fields import Numeric
from gradmill_protocol.wire.schemas import (
    WireLabels,
    WireMask,
    WirePadded,
    WireTensor,
    named_schema,
)
from gradmill_protocol.wire.tensors import LARGEST_VALUE

_Coefficient = Annotated[float, Field(ge=0, le=LARGEST_VALUE), Numeric]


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
    baseline: Annotated[Any, named_schema(BASELINE_OPTIONS, "Baseline")] = "rloo"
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
    entropy: Annotated[float, Field(ge=-LARGEST_VALUE, le=LARGEST_VALUE), Numeric] = Field(
        default=0.0, description="The weight of the entropy bonus."
    )
    kl: _Coefficient = Field(default=0.0, description="The weight of KL(policy || reference).")
    reference_logits: WirePadded = Field(default=None, description="Shaped like `logits`.")
