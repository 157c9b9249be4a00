"""Calls that could work on one thing at a time, or do the same work again, beside plain ones."""

import asyncio
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.speed.timing import heading, interleave, ratio, report
from gradmill_engine import Answer, Question, estimate_from_function, estimate_from_tables
from gradmill_engine.backend.devices import CPU
from gradmill_protocol.validation import read_ask, read_estimate
from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Tell
from gradmill_queue import Job, QueueSettings, open_queue
from gradmill_worker.allocator import keep_freed_memory
from gradmill_worker.jobs.tells import add_part

Call = Callable[[], dict[str, Any]]
_EXAMPLES = 16


def from_tables(request: dict[str, Any]) -> Call:
    """The time includes decoding and validation."""
    body = encode(request, MSGPACK)
    return lambda: estimate_from_tables([read_estimate(decode(body, MSGPACK), Limits())], CPU)[0]


def on_bits(problems: int, bits: int, lost: float = 0.0, **fields: Any) -> Call:
    """`auto` on a noisy reward of single bits and neighbouring pairs. A share is `lost`."""
    logits = np.random.default_rng(0).normal(size=(problems, bits))
    request = {"logits": logits, "distribution": "bernoulli", "batched": True, "seed": 0} | fields
    estimate = read_ask(decode(encode(request, MSGPACK), MSGPACK), Limits()).estimate
    singles, pairs = np.random.default_rng(1).normal(size=(2, bits))

    def reward(rng: np.random.Generator, question: Question) -> Answer:
        x = question.samples
        assert x is not None
        rewards = x @ singles + 0.3 * (x * np.roll(x, 1, 1)) @ pairs
        rewards[rng.random(len(x)) < lost] = np.nan
        if estimate.reward.per_example:
            return Answer(rewards[:, None] + rng.normal(0, 0.3, (len(x), _EXAMPLES)))
        return Answer(rewards + rng.normal(0, 0.1, len(x)))

    return lambda: estimate_from_function(estimate, CPU, partial(reward, np.random.default_rng(2)))


def corners() -> Iterator[tuple[str, Call, Call]]:
    tables = np.random.default_rng(0).normal(size=(10_000, 2, 2))
    bits = {"logits": np.zeros(len(tables) + 1), "distribution": "bernoulli"}
    plain = from_tables(
        bits | {"logits": np.zeros(20_000), "reward": {"table": tables.reshape(-1, 2)}}
    )
    for form, listed in (("lists", tables.tolist()), ("packed", list(tables))):
        factors = [{"variables": [d, d + 1], "table": table} for d, table in enumerate(listed)]
        yield f"10,000 factors, {form}", from_tables(bits | {"reward": {"factors": factors}}), plain
    for problems, size, precision in ((24, 100, 0.3), (1000, 8, 0.3)):
        in_rounds = on_bits(problems, size, samples=1024, precision=precision)
        rows = round(in_rounds()["diagnostics"]["evaluations"].mean())
        name = f"precision, {problems:,} x {size} bits"
        yield name, in_rounds, on_bits(problems, size, samples=rows)
    both = {"per_example": True, "on_missing": "drop"}
    dropping = on_bits(100, 30, 0.15, samples=32, reward=both)
    yield "per_example, 15% dropped", dropping, on_bits(100, 30, samples=32)


async def one_row_tells(asks: int, rows: int) -> np.ndarray:
    """The worker's CPU seconds for each of the last 64 rows, with the asks told in turn."""
    async with open_queue(QueueSettings()) as queue:
        jobs = [Job(work=None, deadline_s=60) for _ in range(asks)]
        for job in jobs:
            await queue.asks.store(job, Expected(4096, None), None)
        clock = []
        for row in range(rows):
            clock.append(time.process_time())
            for job in jobs:
                await add_part(Tell(job.id, np.ones(1), None, 60, rows=np.array([row])), queue, "")
    return np.diff(clock[-65:]) / asks


def import_seconds(modules: str) -> float:
    """Of the CPU, in a new process that has compiled bytecode, as an install does."""
    program = (
        f"import time; t = time.process_time(); import {modules}; print(time.process_time() - t)"
    )
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", program], env=env))


def main() -> None:
    keep_freed_memory()
    heading("Slow corners: the time over that of one table, or of one pass on as many rows")
    for name, corner, plain in corners():
        # As a server does once it has started.
        gc.freeze()
        report(name, *ratio(*interleave(corner, plain, seconds=2, warm_ups=1)))
    heading("A one-row tell of 40 asks in turn after 3,000 rows, over one ask's after 100")
    tells = [asyncio.run(one_row_tells(*size)) for size in ((40, 3000), (1, 100))]
    report("a one-row tell", *ratio(*tells), most=2)
    heading("The time of an import, over that of numpy and httpx")
    imports = [[import_seconds(each) for each in ("gradmill", "numpy, httpx")] for _ in range(10)]
    report("import gradmill", *ratio(*np.array(imports[1:]).T), most=2)
