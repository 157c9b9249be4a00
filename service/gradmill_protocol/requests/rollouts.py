"""The body of /v1/rollouts."""

from typing import Annotated, Any

from pydantic import Field

from gradmill_protocol.catalog.options import BASELINE_OPTIONS
from gradmill_protocol.requests.common import (
    PolicyFields,
)
from gradmill_protocol.wire.fields import (
    Numeric,
    WireLabels,
    WirePadded,
    WireTensor,
)
from gradmill_protocol.wire.schemas import named_schema


class RolloutsRequest(PolicyFields):
    rewards: WirePadded = Field(description="[episodes], or [episodes, steps].")
    lengths: WireTensor = Field(default=None, description="[episodes]; later steps are padding.")
    groups: WireLabels = Field(
        default=None, description="[episodes] labels; baselines stay in a group."
    )
    gamma: Annotated[float, Field(ge=0, le=1), Numeric] = Field(
        default=1.0, description="The discount of the reward-to-go."
    )
    baseline: Annotated[Any, named_schema(BASELINE_OPTIONS, "Baseline")] = "rloo"
    logits: WirePadded = Field(default=None, description="One problem's logits for each step.")
    actions: WirePadded = Field(default=None, description="One sample for each step.")
    behavior_log_probs: WirePadded = Field(
        default=None,
        description="For logged actions: the log-probability that each had when played.",
    )
