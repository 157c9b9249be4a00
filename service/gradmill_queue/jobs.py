"""What passes through the queue, and how large it is: jobs, their outcomes, and told asks."""

import secrets
import time
from functools import cached_property
from typing import Any, ClassVar, Literal, get_args

import msgspec
import numpy as np

from gradmill_protocol.catalog.prices import LONG_SECONDS, Price, price_of
from gradmill_protocol.wire.errors import GradmillError
from gradmill_protocol.wire.flat import Form
from gradmill_protocol.work import upgrades
from gradmill_protocol.work.estimates import Ask, Callback, Estimate, OnMissing, Tell
from gradmill_protocol.work.kinds import Compare, Work
from gradmill_protocol.work.stored import Upgrades
from gradmill_queue.quotas import Quota, Usage

Reply = dict[str, Any]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Lane = Literal["short", "long", "short_calls", "long_calls"]
"""Jobs queue apart by how long they compute, and by whether they wait for a callback's calls, so
that a worker which has enough of one sort can leave it to others and still take the rest."""
LANES: tuple[Lane, ...] = get_args(Lane)

MAX_DELIVERIES = 3
# Moving and decoding this much takes a CPU core some tenths of a second.
_LONG_BYTES = 2**25
# A job of this much memory may have to wait for it, which must not hold up a short lane.
_BUDGETED_BYTES = 2**28
# About what Python spends on holding one small object.
_OBJECT_BYTES = 32


def new_id() -> str:
    """An id that cannot be guessed: on a server without keys, it is all that guards a job."""
    return secrets.token_hex(12)


def is_id(text: str) -> bool:
    return len(text) == 24 and text.isascii() and text.isalnum()


class Job(msgspec.Struct, kw_only=True, dict=True):
    """One piece of work, whether a request waits for it or it runs in the background."""

    upgrades: ClassVar[Upgrades] = upgrades.JOB

    work: Work
    deadline_s: float
    owner: str = ""
    """A hex digest of the API key, or empty on a server without keys."""
    shared: bool = False
    """True where the server has several keys, so that this owner must leave room for others."""
    request_id: str = ""
    id: str = msgspec.field(default_factory=new_id)
    submitted_at: float = msgspec.field(default_factory=time.time)
    background: bool = False
    """Set by the queue: no request waits for this job."""
    trace: dict[str, str] = {}
    """The caller's `traceparent` and `tracestate`, for its callbacks."""

    @property
    def share(self) -> str:
        """Whose share of a worker it uses. Empty where there is nobody to share with."""
        return self.owner if self.shared else ""

    @cached_property
    def price(self) -> Price:
        return price_of(self.work)


class Idempotency(msgspec.Struct, frozen=True):
    """An Idempotency-Key, and a digest of the request as sent, before any seed was drawn."""

    key: str
    request_digest: str


class Timings(msgspec.Struct):
    """Seconds that a job waited, computed, and had a callback in flight."""

    queue: float = 0.0
    compute: float = 0.0
    callback: float = 0.0


class Outcome(msgspec.Struct, kw_only=True):
    """How a job ended: with a reply or with an error."""

    reply: Reply | None = None
    form: Form = Form()
    error: GradmillError | None = None
    timings: Timings = msgspec.field(default_factory=Timings)
    resumable: bool = False
    """A waiting request failed after it got answers, and its job has been kept."""


class JobView(msgspec.Struct):
    """A background job as its owner sees it. `outcome` is set once it succeeded or failed."""

    id: str
    status: Status
    progress: float = 0.0
    outcome: Outcome | None = None
    created_at: float | None = None
    """Given in lists."""


class Told(msgspec.Struct):
    """What remains of an ask after its tell: enough to answer a repeat."""

    upgrades: ClassVar[Upgrades] = upgrades.TOLD

    digest: str
    reply: Reply
    rewards: np.ndarray | None = None
    """As told, with NaN for null. Release 0.1.0 did not keep them."""
    on_missing: OnMissing = "refuse"
    rows: np.ndarray | None = None
    """Those that `rewards` is for, unless that is all. The others were null."""
    form: Form = Form()


class Delivery(msgspec.Struct):
    """A job in a worker's hands. The worker keeps `progress` up to date."""

    job: Job
    lane: Lane
    count: int = 1
    """Its deliveries, this one included. They count from 1 again when it stores an answer."""
    progress: float = 0.0


class QueueStats(msgspec.Struct, kw_only=True):
    """The figures behind readiness and metrics."""

    workers: int
    queued: int
    running: int
    oldest_queued_s: float
    usage: dict[str, Usage]
    """By quota."""


def weigh(value: object) -> int:
    """About how much memory a tree of structs, containers and arrays holds."""
    size = 0
    pending: list[Any] = [value]
    for item in pending:
        kind = type(item)
        if kind is int or kind is float or kind is bool or item is None:
            continue
        if kind is str:
            size += len(item)
        elif kind is np.ndarray:
            size += item.nbytes
        elif kind is dict:
            pending += item
            pending += item.values()
        elif kind is list or kind is tuple:
            pending += item
        elif isinstance(item, msgspec.Struct):
            pending += msgspec.structs.astuple(item)
    return size + _OBJECT_BYTES * len(pending)


def lane_of(job: Job, size: int) -> Lane:
    price = job.price
    long = price.long or size >= _LONG_BYTES or price.peak_bytes >= _BUDGETED_BYTES
    if calls_back(job.work):
        return "long_calls" if long else "short_calls"
    return "long" if long else "short"


def is_large_fit(job: Job) -> bool:
    """Only that has enough arithmetic for each byte to be much quicker on a GPU."""
    work = job.work
    fits = isinstance(work, Tell) or (isinstance(work, Estimate) and not work.precision)
    return fits and job.price.fit_seconds >= LONG_SECONDS


def calls_back(work: Work) -> bool:
    estimate = work.estimate if isinstance(work, Compare) else work
    return isinstance(estimate, Estimate) and isinstance(estimate.reward, Callback)


def destination_of(job: Job) -> Quota | None:
    """The quota that must have room for what this job leaves behind."""
    if isinstance(job.work, Ask):
        return "asks"
    return "results" if job.background else None
