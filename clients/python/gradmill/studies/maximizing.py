"""`maximize`: suggest, evaluate and add, with every worker busy."""

import asyncio
import logging
import math
import time
import uuid
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
from tqdm import tqdm

from gradmill.documents import plain, whole_number
from gradmill.errors import Conflict, GradmillError, InvalidRequest
from gradmill.runtimes import Blocking
from gradmill.studies import calls
from gradmill.studies.calls import StudySession
from gradmill.studies.interrupts import Interrupts
from gradmill.studies.trials import AwaitingOnLoop, Objective, Trial, evaluate
from gradmill.tasks import TaskPool
from gradmill_protocol.studies.variables import same_reward
from gradmill_protocol.wire.limits import MOST_SUGGESTIONS
from gradmill_protocol.wire.study_replies import BestRow, StudyReply

_REFRESH_S = 1.0
# On Windows, Ctrl-C is noticed only between waits.
_WAIT_S = 0.5
# The weight of the newest time in a running mean.
_SMOOTHING = 0.1
# Rows are suggested ahead of need for this many round trips to the server.
_TRIPS_AHEAD = 2
# This many failures in succession more likely come from an outage than from their rows.
_OUTAGE_ROWS = 5
# Another client's row is presumed abandoned after a multiple of our slowest evaluation's time.
_PATIENCE, _LEAST_PATIENCE_S = 4, 5.0

_log = logging.getLogger("gradmill")


class SearchOptions(TypedDict, total=False):
    workers: int
    executor: Executor | None
    max_failures: int
    seed: int | None
    progress: bool | None
    verify: bool


async def maximize(
    study: StudySession, function: Objective, evaluations: int, **options: Unpack[SearchOptions]
) -> BestRow:
    """Evaluate suggested rows until the study holds `evaluations`, and return the best.

    `function` gets one row and returns its reward. `workers` rows are evaluated at once, on
    threads or on your `executor`. A row fails if the function raises or returns None, NaN or an
    infinity; the search goes on, unless `max_failures` rows fail in succession.

    Ctrl-C waits for the evaluations that are running and stores them, and a second does not wait.
    The same call then picks up where it stopped. In a deterministic study it first checks that the
    best row still earns its reward, unless `verify` is false. By default, progress shows on a
    terminal.
    """
    if study.summary.minimize:
        raise InvalidRequest("This study was created with minimize=True. Call study.minimize.")
    return await _Search(study, function, evaluations, **options).run()


async def minimize(
    study: StudySession, function: Objective, evaluations: int, **options: Unpack[SearchOptions]
) -> BestRow:
    """As `maximize`, for a study that was created with minimize=True."""
    if not study.summary.minimize:
        raise InvalidRequest("This study seeks the highest reward. Create one with minimize=True.")
    return await _Search(study, function, evaluations, **options).run()


@dataclass
class _Search:
    study: StudySession
    function: Objective
    evaluations: int
    workers: int = 1
    executor: Executor | None = None
    max_failures: int = 25
    seed: int | None = None
    progress: bool | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        for name in ("evaluations", "workers", "max_failures"):
            setattr(self, name, whole_number(getattr(self, name), name))
        self._threads: Executor | None = None
        self._blocks = isinstance(self.study.runtime, Blocking)
        if self.executor is None and (self.workers > 1 or not self._blocks):
            self._threads = ThreadPoolExecutor(self.workers, "gradmill-maximize")
            self.function = self.function if self._blocks else AwaitingOnLoop(self.function)
        self._running = TaskPool[Any](self._threads or self.executor, self.study.runtime)
        self._unused: list[Any] = []
        """Suggested rows that will bring no reward."""
        self._unstored: list[Trial] = []
        self._sending: tuple[str, list[Trial]] | None = None
        self._failures: list[Trial] = []
        """Since the last success."""
        self._reported: set[type] = set()
        self._evaluation_s = self._trip_s = self._slowest_s = 0.0

    async def run(self) -> BestRow:
        found = await calls.describe(self.study)
        if found.pending:
            _log.warning(
                "%d suggested rows are pending, and count as under way. If the process that took "
                "them has ended, study.release() frees them.",
                found.pending,
            )
        self._stored, self._has_reward = found.evaluations, found.best is not None
        retries = await _lost_to_an_outage(self.study, found)
        hidden = None if self.progress is None else not self.progress
        self._bar = tqdm(total=self.evaluations, initial=self._stored, disable=hidden, unit="row")
        with self._bar, closing(self):
            if self.verify and found.deterministic and found.best:
                await self._verify(found.best)
            try:
                with Interrupts(defer=self._blocks) as interrupts:
                    await self._search(retries, interrupts)
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    await self._wind_up(error)
                raise
            if (best := await self._show_best()) is None:
                raise GradmillError("No row of this study has earned a reward.", "function_failed")
        return best

    async def _verify(self, best: BestRow) -> None:
        """Raise unless the function still gives the best row its stored reward."""
        row = best.settings or np.array(best.sample, np.int32)
        self._running.submit(row, evaluate, self.function, row)
        while not (ended := self._running.take_ended()):
            await self._running.wait(_WAIT_S)
        trial: Trial = ended[0][1].result()
        if not same_reward(trial.reward, best.reward):
            raise Conflict(
                f"The study's best row earned {best.reward}, but the function now gives it "
                f"{trial.error or trial.reward!r}. If the function has changed or is noisy, "
                "use another study. Otherwise pass verify=False.",
                "function_changed",
            ) from trial.error
        self._slowest_s = trial.seconds

    async def _search(self, retries: list[Any], interrupts: Interrupts) -> None:
        shown_at = idle_at = 0.0
        while True:
            started = time.perf_counter()
            # Until one row has earned a reward, failures more likely come from a mistake in the
            # function, and must not use up the study's evaluations.
            if self._has_reward:
                await self._store()
            left = self.evaluations - self._stored - len(self._unstored) - len(self._running)
            idle = self.workers + self._spare_rows() - len(self._running)
            if (count := min(left, idle, MOST_SUGGESTIONS)) > 0:
                if len(self._failures) >= _OUTAGE_ROWS:
                    retries = []
                samples, retries = retries[:count], retries[count:]
                if new := count - len(samples):
                    budget = {"remaining": left - count, "total": self.evaluations}
                    suggested = await calls.suggest(
                        self.study, new, seed=self.seed, patience_s=self._patience_s, **budget
                    )
                    samples += list(suggested)
                for sample in samples:
                    self._running.submit(sample, evaluate, self.function, sample)
                self._trip_s = _smoothed(self._trip_s, time.perf_counter() - started)
            self._bar.update(self._stored + len(self._unstored) - self._bar.n)
            if not self._running:
                idle_at = idle_at or time.perf_counter()
                with interrupts.allowed():
                    if left > 0 and (await self._wait_for_other_clients(started - idle_at)):
                        continue
                break
            idle_at = 0.0
            if not self._bar.disable and time.monotonic() > shown_at + _REFRESH_S:
                shown_at = time.monotonic()
                await self._show_best()
            with interrupts.allowed():
                await self._running.wait(_WAIT_S)
            self._collect()
            if len(self._failures) >= self.max_failures:
                self._give_up()
        if self._unstored:
            self._give_up()

    def close(self) -> None:
        """Start no more evaluations."""
        self._unused += self._running.cancel()
        if isinstance(self.function, AwaitingOnLoop):
            self.function.cancel()
        if self._threads:
            self._threads.shutdown(wait=False)

    async def _wind_up(self, cause: BaseException) -> None:
        """Store what has been paid for, and give back the other rows."""
        self.close()
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            # A task that is cancelled must not linger.
            if self._running and not isinstance(cause, asyncio.CancelledError):
                _log.warning("Waiting for %d evaluations. Ctrl-C skips them.", len(self._running))
                while self._running:
                    await self._running.wait(_WAIT_S)
                    self._take_finished()
                    self.close()
        self._take_finished()
        unused = self._unused + self._running.cancel(running_too=True)
        # Ctrl-C also reaches the function's subprocesses, so these may be no failures of the row.
        unused += [done.sample for done in self._unstored if math.isnan(done.reward)]
        self._unstored = [done for done in self._unstored if not math.isnan(done.reward)]
        try:
            await self._store()
        except GradmillError as error:
            paid = (self._sending[1] if self._sending else []) + self._unstored
            error.answer = _columns(paid)
            raise
        self._bar.update(self._stored - self._bar.n)
        if unused:
            with suppress(GradmillError):
                await calls.release(self.study, unused)

    @property
    def _patience_s(self) -> float | None:
        """How long another client may take over a row before it is presumed dead."""
        return _LEAST_PATIENCE_S + _PATIENCE * self._slowest_s if self._slowest_s else None

    async def _wait_for_other_clients(self, waited_s: float) -> bool:
        """Pause while other clients' rows fill the budget. False if there is no point."""
        found = await calls.describe(self.study)
        self._stored = found.evaluations
        if found.pending <= len(self._unstored) or waited_s > (self._patience_s or -math.inf):
            return False
        await self.study.runtime.sleep(_WAIT_S)
        return True

    def _spare_rows(self) -> int:
        """Each makes the search a little blinder, so they are only for a quick function."""
        if not (self._threads and self.workers > 1 and self._evaluation_s):
            return 0
        finishing = self.workers * self._trip_s / self._evaluation_s
        return min(round(_TRIPS_AHEAD * finishing), self.workers)

    def _take_finished(self) -> BaseException | None:
        """Returns an error that is no failure of a row, such as SystemExit or a broken executor."""
        fatal = None
        for sample, future in self._running.take_ended():
            if (error := CancelledError() if future.cancelled() else future.exception()) is None:
                self._unstored.append(future.result())
            else:
                self._unused.append(sample)
                fatal = fatal or error
        return fatal

    def _collect(self) -> None:
        start = len(self._unstored)
        if fatal := self._take_finished():
            raise fatal
        for done in self._unstored[start:]:
            self._evaluation_s = _smoothed(self._evaluation_s, done.seconds)
            self._slowest_s = max(self._slowest_s, done.seconds)
            if not math.isnan(done.reward):
                self._has_reward, self._failures = True, []
                continue
            self._failures.append(done)
            if type(done.error) not in self._reported:
                self._reported.add(type(done.error))
                message = "Row %s earned no reward. Further failures of this kind are not shown."
                _log.warning(message, plain(done.sample), exc_info=done.error)

    async def _store(self) -> None:
        while self._sending or self._unstored:
            # If Ctrl-C cuts a request short, the same rows go again under the same key.
            if self._sending is None:
                self._sending, self._unstored = (uuid.uuid4().hex, self._unstored), []
            key, rows = self._sending
            counts = await calls.add(self.study, **_columns(rows), idempotency_key=key)
            self._stored, self._sending = counts.evaluations, None

    async def _show_best(self) -> BestRow | None:
        if (found := await calls.describe(self.study)).best:
            note = f"best {found.best.reward:.6g}, {found.failed} failed"
            self._bar.set_postfix_str(note, refresh=False)
        return found.best

    def _give_up(self) -> None:
        last = self._failures[-1].error
        raise GradmillError(
            f"The function failed on {len(self._failures)} rows in succession, the last time with "
            f"{'no reward' if last is None else repr(last)}. Mend it, or raise max_failures.",
            "function_failed",
        ) from last


async def _lost_to_an_outage(study: StudySession, found: StudyReply) -> list[Any]:
    """The failures that a deterministic study ends with, if they are many. They were its most
    promising rows, and it would never suggest them again."""
    if not found.deterministic or found.failed < _OUTAGE_ROWS:
        return []
    samples, rewards = await calls.rows(study)
    last = samples[np.flatnonzero(~np.isnan(rewards)).max(initial=-1) + 1 :]
    return list(last) if len(last) >= _OUTAGE_ROWS else []


def _columns(rows: list[Trial]) -> dict[str, Any]:
    samples: Any = [done.sample for done in rows]
    samples = samples if isinstance(samples[0], dict) else np.stack(samples)
    return {"samples": samples, "rewards": np.array([done.reward for done in rows])}


def _smoothed(mean: float, newest: float) -> float:
    return mean + _SMOOTHING * (newest - mean) if mean else newest
