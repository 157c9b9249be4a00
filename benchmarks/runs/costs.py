"""What `run` adds to a step that has `state`, and what a long run takes to keep and to show."""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Page

from benchmarks.speed.timing import heading, interleave, ratio, report, timed
from gradmill import Client, RunState
from gradmill_protocol.runs import Filing, OlderSteps, Run, merged
from gradmill_queue import QueueSettings, formats, open_queue
from gradmill_queue.records import Key, Put
from testbed.browser import open_browser
from testbed.processes import Api, Process

# The system counts CPU time in ticks of 10 ms, so rivals take turns in blocks of steps.
_BLOCK = 10
# The shape of the logits, and the request's other fields.
CASES = {
    "30 bits x 64": ((30,), {"distribution": "bernoulli", "samples": 64}),
    "32 problems of 20 x 10, x 16": ((32, 20, 10), {"batched": True, "samples": 16}),
    "24 x 8, 24 terms, seeded, x 8": ((24, 8), {"terms": 24, "seeded": True, "samples": 8}),
    "200 x 8, 400 terms, x 16": ((200, 8), {"terms": 400, "samples": 16}),
    "rloo (no lessons), 30 x 4, x 16": ((30, 4), {"estimator": "rloo", "samples": 16}),
}


def step_times(client: Client, servers: list[Process], where: str, seconds: float) -> None:
    """CPU time is that of the caller and all servers, so it counts the writes after a reply."""
    heading(f"A step with `run` over one with `state`, {where}: CPU time, then time to the reply")
    processes = [psutil.Process(), *(psutil.Process(server.pid) for server in servers)]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    for name, (shape, fields) in CASES.items():
        logits = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        reward = partial(_reward, fields.get("terms"))
        step = partial(client.estimate, logits, reward, **fields)
        rivals = partial(step, run=name), partial(step, state=RunState())
        interleave(*rivals, seconds=0, warm_ups=15)
        spent, waits = np.zeros(2), []
        while spent.sum() < seconds:
            for at, rival in enumerate(rivals):
                start = cpu_seconds()
                waits += [timed(rival) for _ in range(_BLOCK)]
                spent[at] += cpu_seconds() - start
        waited = np.median(np.reshape(waits, (-1, 2, _BLOCK)), (0, 2))
        note = f"of {2e3 * spent[1] / len(waits):.1f} ms; {waited[0] / waited[1]:.2f}"
        report(name, spent[0] / spent[1], note, most=1.1)


def _reward(terms: int | None, samples: np.ndarray, *_: object, seeds: object = None) -> np.ndarray:
    return samples[:, np.arange(terms) % samples.shape[1]] / 8 if terms else np.sin(samples.sum(1))


def long_runs() -> None:
    heading("A run of a million steps with 100 terms, beside one of a thousand")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_store(Path(folder), "thousand", 1_000))
        small = _stored_bytes(Path(folder))
        asyncio.run(_store(Path(folder), "million", 1_000_000))
        report("MB stored", (_stored_bytes(Path(folder)) - small) / 1e6, "", most=2)
        with Api(data_dir=folder) as api, open_browser() as browser:
            shows = (
                partial(_show, browser.new_page(), api.url, n) for n in ("million", "thousand")
            )
            report("time to open its page", *ratio(*interleave(*shows, seconds=15, warm_ups=1)))


async def _store(folder: Path, name: str, steps: int) -> None:
    """The records that so many steps leave. Only the archiving is less frequent, to save time."""
    run, older, random = Run(name, name, 0.0, 0.0), OlderSteps(), np.random.default_rng(0)
    names = "expected_reward", "expected_reward_interval", "entropy", "entropy_share", "variance"
    names += "squared_length", "no_signal_share"
    figures = [dict(zip(names, random.random(7).tolist(), strict=True)) for _ in range(997)]
    for each in figures:
        each["expected_terms"] = random.random(100).tolist()
    for step in range(steps):
        run.add(Filing(str(step), 0.0, figures[step % len(figures)], 16, "problem"))
        if step % 50_000 == 0 or step == steps - 64:
            older = OlderSteps(merged(older.followed_by(run.recent[:-20])))
            run.recent, run.archived_at = run.recent[-20:], 1.0
    async with open_queue(QueueSettings(data_dir=folder)) as queue:
        await queue.records.put(Key("run", "", name), Put("runs", formats.pack(run)))
        await queue.records.put(Key("run_steps", "", name), Put("runs", b"", formats.pack(older)))


def _stored_bytes(folder: Path) -> int:
    with closing(sqlite3.connect(folder / "studies.sqlite")) as database:
        return database.execute("SELECT sum(size) FROM records").fetchone()[0]


def _show(page: Page, url: str, name: str) -> None:
    page.goto("about:blank")
    page.goto(f"{url}/#run={name}")
    page.locator("#terms .main-svg").first.wait_for()
