"""The logits and actions of steps that were played, for rollouts and PPO."""

from collections.abc import Callable

from gradmill_protocol.requests.common import PolicyFields
from gradmill_protocol.validation.actions import check_actions
from gradmill_protocol.validation.policy import read_policy
from gradmill_protocol.validation.steps import StepReader, cleared, shaped
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array, as_floats, first_place
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.rollouts import Played

# float32 log-probabilities of certain actions come out a little above 0.
_LOG_PROB_ROUNDING = 1e-4


def read_played(
    request: PolicyFields,
    logits: Array,
    actions: object,
    shape: tuple[int, ...],
    live: Array | None,
    name_step: Callable[[int], str],
    reader: StepReader,
) -> Played:
    """`logits` begins with the axes `shape`, which `live` has too."""
    with reader.naming("logits", "action_mask"):
        policy = read_policy(request, logits, len(shape), name_step, reader.limits, live)
    family = policy.layout.family
    taken = as_floats(reader.raw(actions, "actions", booleans=family.is_bit))
    needed, reason = (*shape, *policy.layout.sample_shape), "one sample for each step"
    if family.is_subset:
        reason += ", with 1 for each item that was chosen and 0 for the others"
    taken = cleared(shaped(taken, needed, "actions", reason), live)
    taken = reader.finite(taken, live, "actions").reshape(policy.problems, -1)
    return Played(policy, check_actions(taken, policy, live, name_step), shape)


def check_log_probs(
    log_probs: Array, live: Array | None, layout: Layout, field: str, reader: StepReader
) -> Array:
    """Return them with 0 at the steps that are not live."""
    log_probs = reader.finite(cleared(log_probs, live), live, field)
    if layout.discrete and (faults := log_probs > _LOG_PROB_ROUNDING).any():
        first_axis = int(faults.reshape(len(faults), -1).any(1).argmax())
        raise InvalidRequest(
            f"{field} of {reader.noun} {first_axis} is above 0, at {first_place(field, faults)}. "
            "Send logarithms of probabilities."
        )
    return log_probs
