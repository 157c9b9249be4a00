"""The bodies of the routes under /v1/studies."""

from typing import Annotated

from pydantic import Field

from gradmill_protocol.requests.common import Count, Index
from gradmill_protocol.wire.fields import Model, Numeric, WireTensor, WireWithNulls

MOST_SUGGESTIONS = 1024


class StudyRequest(Model):
    sizes: list[Count] = Field(
        min_length=1, fail_fast=True, description="Each variable's number of values; 2 for a bit."
    )
    deterministic: bool = Field(
        default=False, description="The same sample always earns the same reward."
    )
    ordered: Annotated[list[bool], Field(fail_fast=True)] | None = Field(
        default=None, description="For each variable, whether neighbouring values are alike."
    )


class ReleaseRequest(Model):
    samples: WireTensor | None = Field(
        default=None, description="`[rows, variables]`. By default, all that are pending."
    )


class StudyRowsRequest(Model):
    samples: WireTensor = Field(description="`[rows, variables]`, each value counted from 0.")
    rewards: WireWithNulls = Field(description="One for each row; `null` marks a failure.")


class SuggestRequest(Model):
    count: Annotated[int, Field(ge=1, le=MOST_SUGGESTIONS), Numeric] = 1
    seed: Index | None = Field(default=None, description="Random unless given.")
    remaining: Index | None = Field(
        default=None,
        description="How many rows you will ask for after these, if you know. "
        "The search then ends on its best guesses, and explores until then.",
    )
