"""Checking that each logged action is one that its logits could have produced."""

from collections.abc import Callable

import numpy as np

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array, describe
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP, Policy


def check_actions(
    actions: Array, policy: Policy, live: Array | None, name_step: Callable[[int], str]
) -> Array:
    """Take finite [steps, variables] with 0 as padding; return them as int64, or as reals."""
    layout, name = policy.layout, policy.layout.distribution
    played = np.True_ if live is None else live.reshape(-1, 1)

    def refuse(faults: Array, reason: str) -> None:
        if (faults := faults & played).any():
            step, variable = divmod(int(faults.argmax()), actions.shape[1])
            which = f" of variable {variable}" if actions.shape[1] > 1 else ""
            raise InvalidRequest(
                f"actions: in {name_step(step)}, the action {describe(actions[step, variable])}"
                f"{which} {reason}."
            )

    if name == "normal":
        return actions
    if name == "gamma":
        refuse(actions <= 0, "is out of range: gamma samples are positive")
        return np.where(played, actions, 1.0)
    refuse(actions % 1 != 0, "is not a whole number")
    ends: Array = np.array(2**31 if layout.total_count is None else layout.total_count + 1)
    if name == "negative_binomial":
        ends = np.array(2**31)
    elif layout.sizes is not None:
        ends = np.resize(layout.sizes, layout.variables)
    elif name in ("categorical", "bernoulli", "ranking"):
        ends = np.array(layout.categories)
    top = f"0 to {ends - 1:.0f}" if ends.ndim == 0 else "0 to its size less 1"
    refuse((actions < 0) | (actions >= ends), f"is out of range: send {top}")
    indices = actions.astype(np.int64)
    if name == "ranking":
        indices = np.where(played, indices, np.arange(layout.variables))
        order = indices.argsort(axis=1, kind="stable")
        repeated = np.zeros(indices.shape, bool)
        ranked = np.take_along_axis(indices, order, 1)
        np.put_along_axis(repeated, order[:, 1:], ranked[:, 1:] == ranked[:, :-1], 1)
        refuse(repeated, "appears twice in the ranking")
    if name in ("categorical", "ranking"):
        chosen = indices[..., None] if name == "categorical" else indices
        logits = np.take_along_axis(policy.logits, chosen, -1).reshape(indices.shape)
        masked = logits == -np.inf
        if name == "categorical":
            gaps = np.subtract(logits, policy.logits.max(-1), dtype=float)
            masked = gaps <= -NEGLIGIBLE_GAP * policy.temperature
        refuse(masked, "is masked, by `action_mask` or by a logit that gives it no probability")
    return indices
