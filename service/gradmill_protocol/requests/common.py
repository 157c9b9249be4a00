"""Fields and defaults that several routes share."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gradmill_protocol.catalog.options import DISTRIBUTION_OPTIONS
from gradmill_protocol.wire.fields import Model, Numeric, canonical
from gradmill_protocol.wire.schemas import ON_MISSING, WireMask, named_schema
from gradmill_protocol.wire.tensors import LARGEST_VALUE
from gradmill_protocol.work.estimates import OnMissing

LARGEST_SEED = 2**53 - 1
Count = Annotated[int, Field(ge=1, le=LARGEST_SEED), Numeric]
Index = Annotated[int, Field(ge=0, le=LARGEST_SEED), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]


def _read_on_missing(value: object) -> OnMissing:
    match canonical(value):
        case "refuse" | "drop" as word:
            return "drop" if word == "drop" else "refuse"
        case int() | float() as reward if type(reward) is not bool and abs(reward) <= LARGEST_VALUE:
            return float(reward)
    raise ValueError('Send "refuse", "drop", or the finite reward that a failure earns')


OnMissingField = Annotated[OnMissing, PlainValidator(_read_on_missing), ON_MISSING]


class PolicyFields(Model):
    distribution: Annotated[Any, named_schema(DISTRIBUTION_OPTIONS, "Distribution")] = "categorical"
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
