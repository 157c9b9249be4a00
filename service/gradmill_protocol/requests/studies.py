"""The bodies of the routes under /v1/studies."""

from typing import Annotated, Any

from pydantic import Field

from gradmill_protocol.requests.common import Count, Index, Positive
from gradmill_protocol.wire.fields import Model, Numeric
from gradmill_protocol.wire.limits import MOST_SUGGESTIONS
from gradmill_protocol.wire.schemas import SETTINGS_OF_ROWS, WireSetting, WireTensor, WireWithNulls
from gradmill_protocol.wire.tensors import LARGEST_VALUE

LONGEST_NAME = 128

_Bound = Annotated[float, Field(ge=-LARGEST_VALUE, le=LARGEST_VALUE), Numeric]


class VariableRequest(Model):
    """A name, and either `values` or a range from `low` to `high`."""

    name: str = Field(min_length=1, max_length=LONGEST_NAME)
    values: Annotated[list[WireSetting], Field(min_length=1)] | None = Field(
        default=None, description="Numbers, text or booleans."
    )
    ordered: bool | None = Field(default=None, description="Neighbouring `values` are alike.")
    low: _Bound | None = None
    high: _Bound | None = None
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
    settings: Annotated[Any, SETTINGS_OF_ROWS] = Field(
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
