"""Evaluating an ask's rows with a local function, at once or on an executor, and telling them."""

import inspect
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from gradmill import asks
from gradmill.documents import whole_number
from gradmill.errors import GradmillError, InvalidRequest, NotFound
from gradmill.fields import RewardFunction
from gradmill.functions import (
    answer_from,
    arguments_for,
    count_terms,
    require_gradients,
    require_seeds_parameter,
    with_seeds,
)
from gradmill.session import Session
from gradmill.state import Ask, TellProgress
from gradmill.tasks import TaskPool
from gradmill_protocol.wire.replies import EstimateReply

TellFields = dict[str, Any]
"""The keywords of `tell`: `rewards`, and perhaps `gradients` and `rows`."""
_RowTasks = TaskPool[tuple[range, tuple[Any, ...]]]


@dataclass
class Evaluation:
    """One round's rows, for a function that takes arrays."""

    ask: Ask
    function: RewardFunction
    logits: Any
    fields: Mapping[str, Any]
    results: list[tuple[range, Any]] = field(default_factory=list)
    """What the function returned, and for which rows."""
    _parts: list[TellFields] = field(default_factory=list)
    """With an executor: each finished task's answer, as a partial tell."""
    _failures: list[BaseException] = field(default_factory=list)

    def arguments(self) -> tuple[Any, ...]:
        """Each holds all the rows."""
        return arguments_for(self.ask, bool(self.fields.get("batched")))

    def read(self, result: Any, arguments: tuple[Any, ...]) -> TellFields:
        """The answer in what the function returned for these arguments."""
        return answer_from(result, self.ask)

    async def tell(self, session: Session, *, first_round: bool) -> EstimateReply | TellProgress:
        """The caller never sees the rewards, so any exception carries those that were computed."""
        whole: TellFields | None = None
        try:
            if not len(self.ask.problems):
                # A study knows every row, and few functions expect an empty batch.
                whole = {"rewards": []}
            elif (executor := self.fields.get("executor")) is not None:
                await self._spread(session, TaskPool(executor, session.runtime))
                whole = self._with_nan_for_late_rows()
            else:
                arguments, function = self.arguments(), with_seeds(self.function, self.ask)
                result = await session.runtime.evaluate(function, *arguments)
                self.results.append((range(len(self.ask.problems)), result))
                whole = self.read(result, arguments)
            return await asks.tell(session, self.ask, **require_gradients(whole, self.ask))
        except GeneratorExit:
            raise
        except BaseException as error:
            # The ask of a later round holds the rewards of those before, so it is worth keeping.
            answer = whole or _joined(self._parts) or (None if first_round else {})
            await asks.abandon(session, self.ask, answer, error)
            raise

    async def _spread(self, session: Session, running: _RowTasks) -> None:
        """After a failure, the tasks that have begun are paid for, so they are awaited and told."""
        if inspect.iscoroutinefunction(self.function):
            raise InvalidRequest("An executor cannot run an async function. Leave executor= out.")
        rows, size = range(len(self.ask.problems)), int(self.fields.get("max_rows") or 1)
        timeout_s, every = self.fields.get("timeout_s"), self.arguments()
        end = math.inf if timeout_s is None else time.monotonic() + timeout_s
        told, telling = 0, True
        try:
            for span in (slice(first, first + size) for first in rows[::size]):
                arguments = tuple(whole[span] for whole in every)
                function = with_seeds(self.function, self.ask, span)
                running.submit((rows[span], arguments), function, *arguments)
            while running and time.monotonic() < end:
                await running.wait(end - time.monotonic())
                self._collect(running)
                if stops := [each for each in self._failures if not isinstance(each, Exception)]:
                    # Ctrl-C waits for no task, and no earlier failure may hide it.
                    raise stops[0]
                if telling and (running or self._failures) and (new := _joined(self._parts[told:])):
                    told = len(self._parts)
                    try:
                        await asks.tell(session, self.ask.id, **new)
                    except GradmillError as error:
                        # The last tell holds every row, so it mends this fault or reports it.
                        telling = False
                        if isinstance(error, NotFound):
                            self._fail(error, running)
            if self._failures:
                raise self._failures[0]
        finally:
            running.cancel()
            self._collect(running)

    def _collect(self, running: _RowTasks) -> None:
        for (rows, arguments), future in running.take_ended():
            try:
                answer = self.read(result := future.result(), arguments)
                require_gradients(answer, self.ask)
                self._parts.append(_as_part(answer, rows, count_terms(self.fields)))
                self.results.append((rows, result))
            except BaseException as error:
                self._fail(error, running)

    def _fail(self, error: BaseException, running: _RowTasks) -> None:
        self._failures.append(error)
        running.cancel()

    def _with_nan_for_late_rows(self) -> TellFields:
        part, count, points = _joined(self._parts), len(self.ask.problems), self.ask.points
        per_row = part["rewards"].shape[1:] if part else ()
        whole = {"rewards": np.full((count, *per_row), np.nan)}
        if points is not None:
            whole["gradients"] = np.zeros(points.shape)
        if part:
            for name, values in whole.items():
                values[part["rows"]] = part[name]
        return whole


async def evaluate_rounds(
    session: Session,
    logits: Any,
    function: RewardFunction,
    fields: Mapping[str, Any],
    kind: type[Evaluation],
) -> tuple[EstimateReply, list[Evaluation]]:
    """Ask, evaluate and tell, and again for each further round that `precision` calls for."""
    asked = dict(fields)
    if asked.pop("executor", None) is not None:
        _check_tasks(asked.pop("max_rows", None), asked.pop("timeout_s", None), asked)
    if fields.get("seeded"):
        require_seeds_parameter(function)
    ask, rounds = await asks.ask(session, logits, **asked), list[Evaluation]()
    while True:
        rounds.append(kind(ask, function, logits, fields))
        reply = await rounds[-1].tell(session, first_round=len(rounds) == 1)
        if isinstance(reply, EstimateReply):
            return reply, rounds
        assert reply.ask is not None
        ask = reply.ask


def _check_tasks(max_rows: Any, timeout_s: Any, fields: Mapping[str, Any]) -> None:
    whole_number(1 if max_rows is None else max_rows, "max_rows")
    if timeout_s is None:
        return
    if not (isinstance(timeout_s, Real) and float(timeout_s) >= 0):
        raise InvalidRequest("timeout_s must be a number of seconds.")
    if str(fields.get("on_missing")).strip().lower() in ("none", "refuse"):
        raise InvalidRequest('timeout_s needs on_missing="drop", or a reward for late rows.')


def _as_part(answer: TellFields, rows: range, terms: int) -> TellFields:
    """A task of one row may return that row's reward, or its terms, without a list around it."""
    with suppress(TypeError, ValueError):
        arrays = {name: np.atleast_1d(np.array(part, np.float64)) for name, part in answer.items()}
        rewards = arrays["rewards"]
        if terms and rewards.ndim == 1 and (terms == 1 or len(rows) == 1):
            rewards = arrays["rewards"] = rewards.reshape(len(rows), -1)
        has_terms = not terms or rewards.shape[1:] == (terms,) or np.isnan(rewards).all()
        if has_terms and all(len(array) == len(rows) for array in arrays.values()):
            return {"rows": np.arange(rows.start, rows.stop), **arrays}
    raise InvalidRequest(
        f"The reward function was given {len(rows)} of the rows, from row {rows[0]} on. "
        f"It must return {f'{terms:,} terms' if terms else 'one number'} for each."
    )


def _joined(parts: list[TellFields]) -> TellFields | None:
    if not parts:
        return None
    columns = {name: [part[name] for part in parts] for name in parts[0]}
    # With `terms` or `per_example`, a row that failed may be one NaN.
    if width := max((each.shape[1] for each in columns["rewards"] if each.ndim == 2), default=0):
        columns["rewards"] = [
            np.full((len(each), width), np.nan) if np.isnan(each).all() else each
            for each in columns["rewards"]
        ]
    return {name: np.concatenate(column) for name, column in columns.items()}
