"""Each stated limit, just under and far over, with caps on the server's memory and time.

    python -m benchmarks.limits [--redis] [--scale N] [NAME ...]

Just under, a request must be served. Far over, it must be refused within a second of its last
byte, by that limit. `--scale 1024` divides the limits by 1,024, and so takes seconds.

Then each estimator gets its largest requests, whose memory must stay under the cost model's price
and the stated worst case. So that they fit in memory, the size limits are 1/16 of the defaults.
"""

import argparse
import http.client
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks.largest_requests import largest_requests
from benchmarks.limit_trials import Request, admitted_by_default, trials
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.encoding import JSON, decode
from gradmill_protocol.wire.limits import Limits
from tests.support.callbacks import CallbackServer
from tests.support.processes import Api, Pool, wait_until

MEMORY_CAP = 8 * 2**30
TIME_CAP_S = 600
REFUSAL_S = 1.0
WORST_CASE_BYTES = 20 * 2**30
"""As docs/api.md states it, for the default limits."""
_MEMORY_SCALE = 16
# Freed memory that a worker may still hold. Any request also takes some that is not priced.
_KEPT_BYTES, _UNPRICED_BYTES = 192 * 2**20, 128 * 2**20
_UNSCALED = ("max_depth", "max_deadline_s")
# With fewer, a study would reach its limit on rows before that on elements.
_LEAST_STUDY_VARIABLES = 256


@dataclass
class Answer:
    status: int
    document: dict
    seconds: float
    """From the request's last byte to the reply's."""
    peak_bytes: int


def scaled_limits(scale):
    defaults = Limits().model_dump()
    scaled = {k: v if k in _UNSCALED else v // scale for k, v in defaults.items()}
    scaled["max_study_variables"] = max(scaled["max_study_variables"], _LEAST_STUDY_VARIABLES)
    return Limits(**scaled)


@contextmanager
def reward_server():
    def answer(call):
        rewards = {"rewards": np.arange(call.rows)}
        return rewards | ({"gradients": call.body["points"]} if "points" in call.body else {})

    with CallbackServer(answer, record=False) as server:
        yield server.url


@contextmanager
def memory_cap(processes):
    """Yields a list that holds the peak of their summed memory. Past the cap, they are killed."""
    watched, peak, done = [psutil.Process(p.pid) for p in processes], [0], threading.Event()

    def watch():
        while True:
            peak[0] = max(peak[0], sum(process.memory_info().rss for process in watched))
            if peak[0] > MEMORY_CAP:
                for process in processes:
                    process.kill()
                return
            if done.wait(0.01):
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def send(request, api, processes):
    if request.before:
        send(request.before, api, processes)
    connection = http.client.HTTPConnection("127.0.0.1", api.port, timeout=TIME_CAP_S)
    headers = {"Content-Type": request.media_type, **request.headers}
    with memory_cap(processes) as peak, ExitStack() as stack:
        stack.callback(connection.close)
        connection.request(request.method, request.path, request.body, headers)
        sent = time.perf_counter()
        response = connection.getresponse()
        body = response.read()
        seconds = time.perf_counter() - sent
    document = decode(body, request.media_type if response.status < 300 else JSON)
    return Answer(response.status, document, seconds, peak[0])


def fault_when_served(answer, check=None):
    if answer.status >= 300:
        return f"not served: {answer.document['detail']}"
    return None if check is None or check(answer.document) else "the gradient is wrong"


def fault_when_refused(answer, word):
    if not 400 <= answer.status < 500:
        return f"answered {answer.status}"
    if word not in answer.document["detail"]:
        return f"refused for another reason: {answer.document['detail']}"
    return None


def _report(name, size, answer, fault):
    figures = f"{answer.status}  {answer.seconds:8.3f} s  {answer.peak_bytes / 2**20:6,.0f} MiB"
    print(f"{name:34} {size:>16,}  {figures}  {fault or 'ok'}", flush=True)
    return fault is not None


def check_memory(names):
    """Returns the number of faults. Memory is counted above that of the idle server."""
    defaults, faults, most = Limits(), 0, 0
    sizes = ("max_elements", "max_replicate_elements")
    scaled = {name: getattr(defaults, name) // _MEMORY_SCALE for name in sizes}
    with Api(**scaled) as api, reward_server() as url:
        process = psutil.Process(api.pid)
        idle = process.memory_info().rss
        for name in names:
            for shape, size, body, price in largest_requests(name, Limits(**scaled), url):
                wait_until(lambda: process.memory_info().rss < idle + _KEPT_BYTES)
                kept = process.memory_info().rss - idle
                answer = send(Request(body), api, [api])
                answer.peak_bytes -= idle
                fault, most = fault_when_served(answer), max(most, answer.peak_bytes)
                if answer.peak_bytes - kept > price.peak_bytes + _UNPRICED_BYTES:
                    fault = f"priced at {price.peak_bytes >> 20} MiB"
                if answer.peak_bytes * _MEMORY_SCALE > WORST_CASE_BYTES:
                    fault = "over the stated worst case"
                faults += _report(f"{name}, {shape}", size, answer, fault)
    print(f"At the default limits, the most would be {most * _MEMORY_SCALE / 2**30:.1f} GiB.")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these limits, sizes or estimators")
    parser.add_argument("--redis", action="store_true", help="through Redis and one worker")
    parser.add_argument("--scale", type=int, default=1, help="divide the limits by this")
    options = parser.parse_args()
    limits, faults = scaled_limits(options.scale), 0
    with ExitStack() as stack:
        if options.redis:
            pool = stack.enter_context(Pool(1, 1, redis_durable=True, **limits.model_dump()))
            api, processes = pool.apis[0], [pool.redis, *pool.apis, *pool.workers]
        else:
            api = stack.enter_context(Api(**limits.model_dump()))
            processes = [api]
        url = stack.enter_context(reward_server())
        for name, trial in trials(limits, url).items():
            if name in (options.names or [name]):
                under, over = trial.sizes()
                answer = send(trial.build(under), api, processes)
                faults += _report(name, under, answer, fault_when_served(answer))
                answer = send(trial.build(over), api, processes)
                slow = "too slow" if answer.seconds > REFUSAL_S else None
                faults += _report("", over, answer, fault_when_refused(answer, trial.word) or slow)
        for name, build in admitted_by_default(url).items():
            if options.scale == 1 and name in (options.names or [name]):
                request, check = build()
                answer = send(request, api, processes)
                faults += _report(name, len(request.body), answer, fault_when_served(answer, check))
    names = [name for name in CATALOG if name in (options.names or [name])]
    if options.scale == 1 and names:
        faults += check_memory(names)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
