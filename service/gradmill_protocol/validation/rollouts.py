"""Requests to /v1/rollouts, in the layouts that RL libraries hold their buffers in.

The shape is read first, and then each tensor against that shape.
"""

import numpy as np

from gradmill_protocol.catalog.options import BASELINE_OPTIONS, GaeOptions
from gradmill_protocol.requests import RolloutsRequest
from gradmill_protocol.validation import buffers, steps
from gradmill_protocol.validation.buffers import Grid
from gradmill_protocol.validation.estimate import read_deadline, read_run
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse, parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, naming
from gradmill_protocol.work.rollouts import GROUP_BASELINES, Ends, Played, Rollouts, last_live_steps

_RAGGED_HINT = "Pad every episode to the same number of steps, and send `lengths`."
_NEED_LOGITS = frozenset({"logits", "actions", "behavior_log_probs", "action_mask"})
_ENDS = ("terminated", "truncated", "episode_starts", "last_dones")
_TENSORS = ("mask", "rewards", "logits", "behavior_log_probs", *_ENDS)
_CRITIC = ("values", "last_values", "next_values")
_NAMED = {*_TENSORS, "actions", "action_mask", *(f"baseline.{name}" for name in _CRITIC)}


def read_rollouts(document: object, limits: Limits) -> Rollouts:
    buffer = _Buffer(parse(RolloutsRequest, document), limits)
    with naming(buffer.grid.first_noun, _NAMED):
        return buffer.read()


class _Buffer:
    """Arrays stay as they were sent until the end, so that messages give the caller's indices."""

    def __init__(self, request: RolloutsRequest, limits: Limits) -> None:
        self.request, self.limits, given = request, limits, request.model_fields_set
        self.baseline, self.options = parse_named(request.baseline, BASELINE_OPTIONS, "baseline")
        self.gae = self.options if isinstance(self.options, GaeOptions) else None
        _check_fields(given, self.baseline)
        self.several = not given.isdisjoint(_ENDS)
        with naming("step" if request.time_major else "row" if self.several else "episode", _NAMED):
            self.sent = steps.read_steps(request, _TENSORS, limits, _RAGGED_HINT)
            if self.gae:
                self.sent |= steps.read_steps(self.gae, _CRITIC, limits, _RAGGED_HINT, "baseline.")
        self.mask = self._with_few_axes("mask") if "mask" in given else None
        self.rewards = self._with_few_axes("rewards")
        self.lengths = buffers.read_lengths(request.lengths, limits) if "lengths" in given else None
        if self._is_column_of_episode_rewards():
            self.rewards = self.rewards[:, 0]
        self.whole = self.rewards.ndim == 1 and not self.several
        self.grid = self._find_grid()
        if self.several and self.grid.rows > self.grid.steps == 1 and "time_major" not in given:
            raise InvalidRequest(
                f"rewards has shape [{self.grid.rows}, 1]. Set `time_major` to true for the steps "
                "of one environment, or to false for one step of each of several."
            )
        limits.check("max_problems", self.grid.rows, "Episodes", "Split the request by group.")
        if self.lengths is not None:
            self.lengths = buffers.check_lengths(self.lengths, self.grid)

    def read(self) -> Rollouts:
        request, grid = self.request, self.grid
        discounted = self.gae is not None or (request.gamma < 1 and not grid.one_axis)
        per_step = not self.whole or discounted or self.mask is not None
        live, lengths, ends = None, self.lengths, None
        if per_step or "logits" in self.sent:
            live, ends = self._read_live_steps()
            lengths = None if live is None else np.count_nonzero(grid.by_row(live), axis=1)
        empty = np.zeros(grid.rows, bool) if lengths is None else lengths == 0
        if self.whole:
            rewards, live, lengths, missing = self._settle_episode_rewards(live, lengths)
            rewards = self._paid_at_last_step(rewards, live) if discounted else rewards
        else:
            rewards, live, missing = buffers.settle_missing(
                self.rewards, live, grid, ends, request.on_missing
            )
            rewards = grid.by_row(rewards)
        drops = request.on_missing == "drop"
        if drops and missing and live is not None:
            lengths = np.count_nonzero(grid.by_row(live), axis=1)
            ends = ends and buffers.ends_within(ends, grid.by_row(live))
        critic = None
        if self.gae:
            critic = buffers.read_critic(self.sent, self.gae.decay, grid, live, self.lengths, ends)
            if self.whole and self.sent["values"].ndim == 1 and grid.one_axis and grid.rows > 1:
                buffers.check_not_one_trajectory(critic, request.gamma)
        played = self._read_played(live)
        k, epsilon = vars(self.options).get("k", 1), vars(self.options).get("epsilon", 0.0)
        groups = buffers.read_groups(request.groups, self.baseline, k, self.limits, empty | drops)
        return Rollouts(
            rewards=rewards,
            shape=grid.shape if per_step else (grid.rows,),
            time_major=grid.time_major,
            live=None if live is None else grid.by_row(live),
            lengths=lengths,
            ends=ends,
            groups=groups,
            gamma=request.gamma,
            baseline=self.baseline,
            critic=critic,
            epsilon=epsilon,
            k=k,
            normalize=request.normalize,
            played=played,
            behavior_log_probs=self._read_behavior(played, live) if played else None,
            max_weight=request.max_weight or (1.0 if self.baseline == "vtrace" else None),
            whole_episode_rewards=self.whole,
            missing=missing,
            dropped=drops and missing > 0,
            deadline_s=read_deadline(request, self.limits),
            run=read_run(request),
        )

    def _with_few_axes(self, field: str) -> Array:
        array = self.sent[field]
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[..., 0]
        if array.ndim not in (1, 2):
            raise InvalidRequest(
                f"{field} has shape {list(array.shape)}. Send [episodes] or [episodes, steps]. "
                "With several agents, fold them into the rows: [environments x agents, steps]."
            )
        return array

    def _is_column_of_episode_rewards(self) -> bool:
        """[N, 1] beside a mask of several steps, as a reward model gives them."""
        rewards, mask = self.rewards, self.mask
        if mask is None or mask.ndim == 1 or rewards.shape[1:] != (1,) or self.several:
            return False
        rows: int = mask.shape[self.request.time_major]
        return mask.shape != rewards.shape and rows == len(rewards)

    def _find_grid(self) -> Grid:
        rewards, time_major = self.rewards, self.request.time_major
        if rewards.ndim == 2:
            rows, length = rewards.shape[::-1] if time_major else rewards.shape
            return Grid(rows, length, time_major, self.several)
        if self.several:
            return Grid(1, len(rewards), False, True, one_axis=True)
        if self.lengths is None and (self.mask is None or self.mask.ndim == 1):
            return Grid(len(rewards), 1, time_major, False, one_axis=True)
        return Grid(len(rewards), self._count_steps(), time_major, False)

    def _count_steps(self) -> int:
        """Where the rewards have no time axis, from the first tensor that does."""
        axis = int(not self.request.time_major)
        for array in (self.mask, self.sent.get("logits")):
            if array is not None and array.ndim > 1:
                return int(array.shape[axis])
        if (values := self.sent.get("values")) is not None and values.ndim > 1:
            ends_with_bootstrap = self.sent.keys().isdisjoint({"last_values", "next_values"})
            return max(1, int(values.shape[axis]) - ends_with_bootstrap)
        return 1 if self.lengths is None else max(1, int(self.lengths.max()))

    def _read_live_steps(self) -> tuple[Array | None, Ends | None]:
        grid, hint = self.grid, "Split the request, or send `gamma` as 1."
        self.limits.check("max_elements", grid.rows * grid.steps, "Episodes x steps", hint)
        live = unpadded = None if self.lengths is None else grid.first_steps(self.lengths)
        if self.mask is not None:
            mask = steps.as_flags(grid.per_step(self.mask, "mask"), unpadded, "mask")
            live = mask if unpadded is None else mask & unpadded
            if not self.whole:
                masked = ~mask if unpadded is None else ~mask & unpadded
                buffers.check_nothing_is_lost(self.rewards, masked, live, grid)
        return live, buffers.read_ends(self.sent, grid, live, unpadded) if self.several else None

    def _settle_episode_rewards(
        self, live: Array | None, lengths: Array | None
    ) -> tuple[Array, Array | None, Array | None, int]:
        grid = self.grid
        whole = Grid(grid.rows, 1, False, False, one_axis=True)
        played = None if lengths is None else lengths > 0
        with naming("episode", _NAMED):
            rewards, kept, missing = buffers.settle_missing(
                self.rewards, played, whole, None, self.request.on_missing
            )
        if kept is not played and kept is not None:
            lengths = kept * (1 if lengths is None else lengths)
            if live is not None or grid.one_axis:
                live = kept if live is None else grid.as_sent(grid.by_row(live) & kept[:, None])
        return rewards, live, lengths, missing

    def _paid_at_last_step(self, rewards: Array, live: Array | None) -> Array:
        grid = self.grid
        paid = grid.by_row(np.zeros(grid.shape, rewards.dtype))
        last = last_live_steps(None if live is None else grid.by_row(live))
        paid[np.arange(grid.rows), last] = rewards
        return paid

    def _read_played(self, live: Array | None) -> Played | None:
        grid, logits = self.grid, self.sent.get("logits")
        if logits is None:
            return None
        if logits.shape[: len(grid.shape)] != grid.shape:
            axes = "steps and episodes" if grid.time_major else "episodes and steps"
            raise InvalidRequest(
                f"logits has shape {list(logits.shape)}, but must begin with the "
                f"{grid.first_noun + 's' if grid.one_axis else axes}: {list(grid.shape)}."
            )
        return steps.read_played(
            self.request, logits, grid.shape, live, grid.name_step, self.limits
        )

    def _read_behavior(self, played: Played, live: Array | None) -> Array | None:
        grid, layout, field = self.grid, played.policy.layout, "behavior_log_probs"
        if (log_probs := self.sent.get(field)) is None:
            return None
        summed = log_probs.shape == (grid.rows,) and not steps.fits(log_probs, grid.shape)
        if summed and self.whole and self.baseline != "vtrace":
            # With one reward for each episode, only the sum over its steps matters.
            kept = None if live is None else np.asarray(grid.by_row(live).any(1))
            with naming("episode", _NAMED):
                return steps.check_log_probs(log_probs, kept, layout, field)
        reason = "one for each step, summed over its variables"
        log_probs = steps.shaped(log_probs, grid.shape, field, reason)
        return grid.by_row(steps.check_log_probs(log_probs, live, layout, field))


def _check_fields(given: set[str], baseline: str) -> None:
    """Which of them go together, and with which baselines."""
    ends, logged = given.intersection(_ENDS), "behavior_log_probs" in given
    if ends and baseline in GROUP_BASELINES:
        raise InvalidRequest(
            f"`{min(ends)}` serves the baselines vtrace, gae and none. The {baseline} baseline "
            "compares whole episodes, so it needs one in each row, with `lengths` or `mask`."
        )
    lacks_starts = "last_dones" in ends and "episode_starts" not in ends
    if lacks_starts or (ends == {"episode_starts"} and baseline != "none"):
        raise InvalidRequest(
            "`episode_starts` and `last_dones` go together: the second says, for each row, "
            "whether its last step ended an episode."
        )
    if (some := given & _NEED_LOGITS) and not given >= {"logits", "actions"}:
        raise InvalidRequest(f"With `{min(some)}`, send both `logits` and `actions`.")
    if "max_weight" in given and not logged:
        raise InvalidRequest("`max_weight` caps the weights of `behavior_log_probs`. Send both.")
    if baseline == "vtrace" and not logged:
        raise InvalidRequest(
            "The vtrace baseline needs `behavior_log_probs`, `logits` and `actions`. If the "
            "actions were drawn from the current policy, use gae."
        )
    if baseline == "best_of_k" and logged:
        raise InvalidRequest(
            "The best_of_k baseline takes no `behavior_log_probs`: the best of a group depends on "
            "all its episodes, which one episode's weight cannot correct. Use its advantages with "
            "/v1/ppo instead."
        )
