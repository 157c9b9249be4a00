"""`python -m benchmarks.endurance chaos|soak|overload`. Exits with 1 if a promise is broken."""

import argparse
import asyncio
import dataclasses
import sys

from benchmarks.endurance import chaos, overload, soak, takeover
from tests.support.processes import Api, Pool, RedisServer


def run_chaos(seed):
    with Pool(apis=1, workers=2) as pool:
        yield "one killed worker", takeover.run(pool)
    with Pool(apis=2, workers=3, redis=RedisServer(durable=True)) as pool:
        yield "random kills", asyncio.run(chaos.run(pool, jobs=5000, kills=30, seed=seed))


def in_both_modes(measure, **settings):
    with Pool(apis=1, workers=1, **settings) as pool:
        yield "Redis", asyncio.run(measure(pool))
    with Api(**settings) as api:
        yield "embedded", asyncio.run(measure(api))


def run_soak(seed):
    return in_both_modes(
        lambda server: soak.run(server, requests=100_000, rounds=10, seed=seed), **soak.SETTINGS
    )


def run_overload(seed):
    return in_both_modes(
        lambda server: overload.run(server, seconds=60, seed=seed), max_queue_jobs=500
    )


def main():
    runs = {"chaos": run_chaos, "soak": run_soak, "overload": run_overload}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faults = []
    for mode, report in runs[arguments.run](arguments.seed):
        print(f"{arguments.run}, {mode}:")
        for name, value in dataclasses.asdict(report).items():
            print(f"  {name}: {value}", flush=True)
        faults += [f"{mode}: {fault}" for fault in report.faults()]
    print("\n".join(faults) or "Every promise held.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
