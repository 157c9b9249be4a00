"""Ten times what the server can do, sent on the clock whether or not it answers."""

import asyncio
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp

from benchmarks.endurance.traffic import (
    api_of,
    in_parallel,
    megabytes,
    open_session,
    seeded_request,
)

_FACTOR = 10
# Costly enough that this one process can send ten times as many as a worker computes.
_SAMPLES = 500_000
# From the middle of the run, when the queue has long been full, to its end.
_ALLOWED_GROWTH_MB = 64


@dataclass
class Report:
    capacity_per_s: float
    sent_per_s: float
    served_per_s: float
    answers: dict
    peak_megabytes_first_half: dict
    peak_megabytes_second_half: dict
    recovery_s: float
    answers_afterwards: dict

    def faults(self):
        if set(self.answers) != {"200", "429"}:
            yield f"expected replies and 429s with Retry-After, and nothing else: {self.answers}"
        if set(self.answers_afterwards) != {"200"}:
            yield f"it did not recover: {self.answers_afterwards}"
        for name, peak in self.peak_megabytes_second_half.items():
            if peak - self.peak_megabytes_first_half[name] > _ALLOWED_GROWTH_MB:
                yield f"{name} kept growing, to {peak} MB"


async def run(server, *, seconds, seed):
    dice, seeds = random.Random(seed), itertools.count(seed)
    async with open_session() as session:

        async def send(answers):
            body = seeded_request(next(seeds), samples=_SAMPLES)
            try:
                async with session.post(f"{api_of(server).url}/v1/estimate", json=body) as response:
                    await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                answers[type(error).__name__] += 1
                return
            advised = response.status != 429 or "Retry-After" in response.headers
            answers[str(response.status) if advised else "429 without Retry-After"] += 1

        before, during, afterwards = Counter(), Counter(), Counter()
        started = time.monotonic()
        await in_parallel(4, [before] * max(20, 2 * seconds), send)
        capacity = before["200"] / (time.monotonic() - started)

        started = due = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            peaks = tasks.create_task(_peaks(server, seconds / 2))
            while (due := due + dice.expovariate(_FACTOR * capacity)) < started + seconds:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(send(during))
            stopped = time.monotonic()
        drained = time.monotonic()
        await in_parallel(4, [afterwards] * 20, send)
    return Report(
        round(capacity, 1),
        round(during.total() / (stopped - started), 1),
        round(during["200"] / (drained - started), 1),
        dict(during),
        *peaks.result(),
        round(drained - stopped, 1),
        dict(afterwards),
    )


async def _peaks(server, half_s):
    halves = [Counter(), Counter()]
    for peaks in halves:
        until = time.monotonic() + half_s
        while time.monotonic() < until:
            peaks |= Counter(await asyncio.to_thread(megabytes, server))
            await asyncio.sleep(0.2)
    return map(dict, halves)
