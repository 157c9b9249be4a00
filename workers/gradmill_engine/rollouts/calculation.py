"""A rollouts or PPO request, computed a piece at a time so that other jobs can take turns."""

import math

import numpy as np
import torch

from gradmill_engine.backend.devices import to_host
from gradmill_engine.rollouts.advantages import (
    defined,
    find_advantages,
    moments_of,
    normalized,
    on_live_steps,
)
from gradmill_engine.rollouts.episodes import Episodes, Weights
from gradmill_engine.rollouts.policies import checked, chunks_of, gradient_as_sent
from gradmill_engine.rollouts.ppo import ppo_reply
from gradmill_engine.rollouts.scan import Pieces
from gradmill_protocol.validation.buffers import Grid
from gradmill_protocol.validation.steps import cleared
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import GROUP_BASELINES, Played, Ppo, Rollouts


class Calculation:
    def __init__(self, work: Rollouts | Ppo, device: torch.device) -> None:
        self._pieces = (
            ppo_reply(work, device) if isinstance(work, Ppo) else _rollouts_reply(work, device)
        )

    def advance(self) -> dict[str, object] | None:
        """The reply, once the last piece is done."""
        try:
            # An overflow is found in the results, where its episode can be named.
            with np.errstate(all="ignore"):
                next(self._pieces)
        except StopIteration as end:
            reply: dict[str, object] = end.value
            return reply
        return None


def _rollouts_reply(rollouts: Rollouts, device: torch.device) -> Pieces[dict[str, object]]:
    played, behavior = rollouts.played, rollouts.behavior_log_probs
    floats = (played.policy.logits if played else rollouts.rewards).dtype
    episodes, log_probs, weights = Episodes(rollouts), None, None
    compared = episodes.rows
    if rollouts.baseline in GROUP_BASELINES:
        groups = rollouts.groups[compared]
        compared = compared[np.bincount(groups)[groups] > rollouts.k]
    left_alone = len(episodes.rows) - len(compared)
    if played and behavior is not None:
        log_probs = yield from _log_probs(rollouts, played, device)
        weights = yield from Weights.of(rollouts, log_probs, behavior)
    # Advantages that go on into other sums keep their digits until then.
    inner = np.dtype(np.float64) if played or rollouts.normalize else floats
    advantages, returns = yield from find_advantages(
        rollouts, compared, np.exp(weights.logs) if weights else None, inner
    )
    counts = _live_counts(rollouts, compared)
    if rollouts.normalize:
        advantages = normalized(_checked(rollouts, advantages, inner, "advantage"), counts)
    if counts is not None and len(rollouts.shape) == 1:
        counts = counts != 0
    _, variance = moments_of(advantages, counts)
    truncated = len(episodes.unfinished) or (rollouts.ends and rollouts.ends.truncated is not None)
    biased = rollouts.normalize or rollouts.dropped or left_alone or (weights and weights.capped)
    plain = rollouts.baseline in ("none", "rloo") and rollouts.gamma == 1
    reply: dict[str, object] = {
        "advantages": _for_reply(rollouts, advantages, floats, "advantage"),
        "returns": _for_reply(rollouts, returns, floats, "return"),
        "unbiased": plain and not truncated and not biased,
        "diagnostics": (yield from episodes.diagnostics(weights))
        | {"advantage_variance": defined(variance), "missing": rollouts.missing},
    }
    if played:
        kept = max(1, episodes.count - left_alone)
        reply |= yield from _gradient(rollouts, played, advantages / kept, log_probs, device)
    return reply


def _live_counts(rollouts: Rollouts, compared: Array) -> Array | None:
    """The live steps that each advantage stands for. An episode that was left out has none."""
    counts = rollouts.live
    if rollouts.rewards.ndim == 1:
        counts = None if rollouts.lengths is None else rollouts.lengths[:, None]
    if len(compared) == len(rollouts.rewards):
        return counts
    kept = np.zeros((len(rollouts.rewards), 1), bool)
    kept[compared] = True
    shape = rollouts.rewards.shape if rollouts.rewards.ndim == 2 else kept.shape
    return np.broadcast_to(kept, shape) if counts is None else counts * kept


def _checked(rollouts: Rollouts, values: Array, floats: np.dtype[np.generic], what: str) -> Array:
    def name_row(row: int) -> str:
        if rollouts.ends is None:
            return f"episode {row}"
        # An overflow spreads to the steps before it, so the last one of a row is its cause.
        return f"row {row}, step {np.flatnonzero(~np.isfinite(values[row].astype(floats)))[-1]}"

    return checked(values, floats, what, name_row)


def _for_reply(rollouts: Rollouts, values: Array, floats: np.dtype[np.generic], what: str) -> Array:
    values, live = _checked(rollouts, values, floats, what), rollouts.live
    if live is not None and rollouts.rewards.ndim == 1 and len(rollouts.shape) == 2:
        values = on_live_steps(values, live, live.shape, floats)
    return _grid(rollouts, rollouts.shape).as_sent(values)


def _grid(rollouts: Rollouts, shape: tuple[int, ...]) -> Grid:
    """The buffer's grid, for a tensor that is sent with the leading axes `shape`."""
    rows, several = len(rollouts.rewards), rollouts.ends is not None
    return Grid(rows, math.prod(shape) // rows, rollouts.time_major, several, len(shape) == 1)


def _log_probs(rollouts: Rollouts, played: Played, device: torch.device) -> Pieces[Array]:
    log_probs = np.empty(played.policy.problems)
    for chunk in chunks_of(played, device):
        log_probs[chunk.steps] = chunk.log_probs()
        yield
    by_row = _grid(rollouts, played.shape).by_row(log_probs.reshape(played.shape))
    return cleared(by_row, rollouts.live)


def _gradient(
    rollouts: Rollouts,
    played: Played,
    weights: Array,
    log_probs: Array | None,
    device: torch.device,
) -> Pieces[dict[str, object]]:
    policy, grid, live = played.policy, _grid(rollouts, played.shape), rollouts.live
    weights = on_live_steps(weights / policy.temperature, live, (grid.rows, grid.steps), np.float64)
    weights = grid.as_sent(weights).reshape(-1)
    gradient, found = np.empty(policy.logits.shape, policy.logits.dtype), np.empty(len(weights))
    for chunk in chunks_of(played, device):
        gradient[chunk.steps] = to_host(chunk.weighted_score(weights[chunk.steps]))
        if log_probs is None:
            found[chunk.steps] = chunk.log_probs()
        yield
    if log_probs is None:
        log_probs = cleared(grid.by_row(found.reshape(grid.shape)), live)
    sent = grid.as_sent(log_probs).reshape(-1)
    sent = checked(sent, gradient.dtype, "log-probability", grid.name_step)
    return {
        "gradient": gradient_as_sent(played, gradient, grid.name_step),
        "log_probs": sent.reshape(played.shape),
    }
