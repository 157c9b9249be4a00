"""Reply bodies of the routes under /v1/studies, as `replies` has them for the others."""

from datetime import datetime

from pydantic import BaseModel, Field

from gradmill_protocol.wire.replies import Errors, Tensor


class BestRow(BaseModel):
    sample: list[int]
    reward: float = Field(description="For a noisy reward, the row's estimated mean.")
    interval: float | None = Field(
        description="Half-width of a 95% interval for `reward`: 0 if the study is deterministic, "
        "and null while its rows say nothing of the noise."
    )


class StudySummary(BaseModel):
    name: str
    sizes: list[int]
    deterministic: bool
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


class StudiesReply(BaseModel):
    studies: list[StudySummary] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` of the next page, or null after the last.")


class StudyRowsReply(BaseModel):
    samples: Tensor = Field(description="`[rows, variables]`, oldest first.")
    rewards: Errors = Field(description="Null, or NaN when packed, for a row that failed.")
    next: str | None = Field(description="The `cursor` of the next page, or null after the last.")


class SuggestReply(BaseModel):
    samples: Tensor = Field(description="`[rows, variables]`: the rows to evaluate next.")
