"""Reply bodies of the routes under /v1/studies, as `replies` has them for the others."""

from datetime import datetime

from pydantic import BaseModel, Field

from gradmill_protocol.wire.replies import Errors, Paged, Tensor
from gradmill_protocol.wire.schemas import WireSetting

_BY_NAME = "In a study with `variables`: their values by name."


class StudyVariable(BaseModel):
    name: str
    values: list[WireSetting] | None = None
    ordered: bool | None = None
    low: float | None = None
    high: float | None = None
    log: bool | None = None
    step: float | None = None


class BestRow(BaseModel):
    sample: list[int]
    settings: dict[str, WireSetting] | None = Field(default=None, description=_BY_NAME)
    reward: float = Field(description="For a noisy reward, the row's estimated mean.")
    interval: float | None = Field(
        description="Half-width of a 95% interval for `reward`: 0 if the study is deterministic, "
        "and null while its rows say nothing of the noise."
    )


class StudySummary(BaseModel):
    name: str
    variables: list[StudyVariable] | None = None
    sizes: list[int]
    deterministic: bool
    minimize: bool = False
    ordered: list[bool]
    created_at: datetime


class StudyCounts(BaseModel):
    evaluations: int = Field(description="The study's rows, failed ones included.")
    failed: int = Field(description="Rows whose reward is null.")
    pending: int = Field(description="Rows that were suggested, and not yet added or released.")


class StudyDescription(StudyCounts, StudySummary):
    pass


class StudyReply(StudyDescription):
    best: BestRow | None = Field(description="Null until a row has earned a reward.")


class StudiesReply(Paged):
    studies: list[StudySummary] = Field(description="Newest first.")


class StudyRowsReply(Paged):
    samples: Tensor = Field(description="`[rows, variables]`, oldest first.")
    settings: list[dict[str, WireSetting]] | None = Field(default=None, description=_BY_NAME)
    rewards: Errors = Field(description="Null, or NaN when packed, for a row that failed.")


class SuggestReply(BaseModel):
    samples: Tensor = Field(description="`[rows, variables]`: the rows to evaluate next.")
    settings: list[dict[str, WireSetting]] | None = Field(default=None, description=_BY_NAME)
