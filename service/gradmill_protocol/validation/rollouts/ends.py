"""Where episodes end, in rows that hold several."""

import numpy as np

from gradmill_protocol.requests.rollouts import RolloutsRequest
from gradmill_protocol.validation.rollouts.grid import Grid
from gradmill_protocol.validation.steps import StepReader
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import GROUP_BASELINES, Ends

END_FIELDS = frozenset({"terminated", "truncated", "episode_starts", "last_dones"})


def check_end_fields(given: set[str], baseline: str) -> None:
    """`given` are the END_FIELDS of a request."""
    if given and baseline in GROUP_BASELINES:
        raise InvalidRequest(
            f"`{min(given)}` serves the baselines gae and none. The {baseline} baseline compares "
            "whole episodes, so it needs one in each row, with `lengths` or `mask`."
        )
    if given & {"terminated", "truncated"} and given & {"episode_starts", "last_dones"}:
        raise InvalidRequest(
            "Send either `terminated` and `truncated`, or `episode_starts` and `last_dones`."
        )
    if given == {"last_dones"} or (given == {"episode_starts"} and baseline == "gae"):
        raise InvalidRequest(
            "`episode_starts` and `last_dones` go together: the second says, for each row, "
            "whether its last step ended an episode."
        )


def read_ends(
    request: RolloutsRequest,
    grid: Grid,
    live: Array | None,
    unpadded: Array | None,
    reader: StepReader,
) -> Ends:
    """`unpadded` marks the steps within `lengths`. It and `live` are as sent."""

    def flags(field: str, counted: Array | None) -> Array:
        if (value := getattr(request, field)) is None:
            return grid.by_row(np.zeros(grid.shape, bool))
        sent = grid.per_step(reader.raw(value, field, booleans=True), field)
        marked = reader.flags(sent, live, field)
        return grid.by_row(marked if counted is None else marked & counted)

    if request.episode_starts is None:
        terminated = flags("terminated", live)
        truncated = flags("truncated", live) & ~terminated
        return Ends(terminated | truncated, truncated) if truncated.any() else Ends(terminated)
    # A masked step's start counts: environments that spend a step on their reset mark that one.
    starts = flags("episode_starts", unpadded)
    ended = np.zeros_like(starts)
    ended[:, :-1] = starts[:, 1:]
    if request.last_dones is not None:
        last = reader.raw(request.last_dones, "last_dones", booleans=True)
        ended[:, -1] = reader.flags(grid.per_row(last, "last_dones"), None, "last_dones")
    if live is not None:
        ended = _moved_to_live_steps(ended, grid.by_row(live))
    return Ends(ended, began_earlier=~starts[:, 0])


def episode_numbers(ended: Array) -> Array:
    """[N, T]: how many episodes of its row ended before each step."""
    numbers: Array = ended.cumsum(1, dtype=np.int32) - ended
    return numbers


def _moved_to_live_steps(ended: Array, live: Array) -> Array:
    """An end at a masked step belongs to the live step before it."""
    rows, steps = np.nonzero(ended & ~live)
    moved: Array = ended & live
    if len(rows):
        live_steps = np.where(live, np.arange(live.shape[1], dtype=np.int32), -1)
        before = np.maximum.accumulate(live_steps, axis=1)[rows, steps]
        moved[rows[before >= 0], before[before >= 0]] = True
    return moved
