"""The errors that both queues give, worded once."""

from gradmill_protocol.wire.errors import (
    BodyTooLarge,
    Conflict,
    DeadlineExceeded,
    Failure,
    GradmillError,
    NotFound,
    QueueFull,
    Unavailable,
)
from gradmill_queue.jobs import MAX_DELIVERIES
from gradmill_queue.quotas import Bound

# For each quota: what it holds, the hint, and the settings for its entries and its bytes.
_QUOTAS = {
    "queue": ("unfinished jobs", "Try again shortly", "QUEUE_JOBS", "QUEUE_BYTES"),
    "asks": ("open asks", "Answer earlier asks with /v1/tell", "ASKS", "ASK_BYTES"),
    "results": ("unread results", "Fetch earlier jobs' results", "RESULTS", "RESULT_BYTES"),
    "studies": ("studies and their rows", "Delete a study", "STUDIES", "STUDY_BYTES"),
    "runs": ("training runs", "Delete a run", "RUNS", "RUN_BYTES"),
    "run_steps": ("runs' older steps", "Delete a run", "RUNS", "RUN_BYTES"),
}


class UnfitRedis(Failure):
    """Redis answers, but cannot be used."""


def no_room(quota: str, shortage: str, size: int, bound: Bound) -> GradmillError:
    contents, hint, entries_setting, bytes_setting = _QUOTAS[quota]
    if size > bound.bytes:
        return BodyTooLarge(
            f"This request takes {size:,} bytes to keep, and all {contents} may take "
            f"{bound.bytes:,} (GRADMILL_MAX_{bytes_setting}). Split the batch."
        )
    subject = "The server holds" if shortage == "full" else "This API key holds"
    return QueueFull(
        f"{subject} as many {contents} as it may "
        f"(GRADMILL_MAX_{entries_setting}, GRADMILL_MAX_{bytes_setting}). {hint}."
    )


def no_queue() -> GradmillError:
    return Unavailable("The queue cannot be reached. Try again shortly.", code="no_queue")


def no_disk() -> GradmillError:
    return Unavailable(
        "The server cannot use its data folder (GRADMILL_DATA_DIR), and has logged the reason.",
        code="no_disk",
    )


def no_worker() -> GradmillError:
    return Unavailable(
        "No worker is running. Try again shortly, or start one with `gradmill worker`.",
        code="no_worker",
    )


def vanished() -> GradmillError:
    return Unavailable("The queue lost track of this job. Send it again.", code="job_lost")


def overdue() -> GradmillError:
    return DeadlineExceeded(
        "The deadline passed, and the work was stopped. Raise `deadline_s`, or lower `samples`."
    )


def killed_workers() -> GradmillError:
    # Not a 503: a client that retried it would kill more workers.
    return GradmillError(
        f"The job was delivered {MAX_DELIVERIES} times, and each time its worker died. "
        "If it needs more memory than a worker has, split the batch.",
        code="too_many_deliveries",
    )


def reused_key() -> GradmillError:
    return Conflict(
        "This Idempotency-Key was used with a different request. Use a new key for a new job."
    )


def unknown_job() -> GradmillError:
    return NotFound("No job has this id: it is mistyped, has expired, or belongs to another key.")


def unknown_ask() -> GradmillError:
    return NotFound(
        "No ask has this id: it is mistyped, has expired, or belongs to another key. Ask again."
    )


ENDINGS = {
    "overdue": overdue,
    "killed": killed_workers,
    "no_worker": no_worker,
    "no_queue": no_queue,
    "vanished": vanished,
}
"""The ways in which a job fails without a worker's word, by their stored names."""
