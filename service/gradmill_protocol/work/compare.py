"""A validated comparison. This struct is stored: see `stored`."""

from typing import Any

from msgspec import Struct

from gradmill_protocol.work.estimates import Estimate


class Compare(Struct, tag="compare"):
    """`contenders` holds each estimator's name and options; `estimate` holds all the rest."""

    estimate: Estimate
    contenders: list[tuple[str, dict[str, Any]]]
    repeats: int

    @property
    def deadline_s(self) -> float:
        return self.estimate.deadline_s
