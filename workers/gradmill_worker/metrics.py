"""A worker's Prometheus metrics. No label holds anything that a caller wrote."""

from prometheus_client import Counter, Gauge, Histogram

from gradmill_queue.jobs import Reply

JOBS = Counter(
    "gradmill_worker_jobs", "Jobs that ended: ok, stopped, or an error's code.", ["kind", "outcome"]
)
JOBS_IN_HAND = Gauge("gradmill_worker_jobs_in_hand", "Jobs being worked on.")
JOB_SECONDS = Histogram(
    "gradmill_worker_job_seconds",
    "Time that a job spent queued, computing and waiting for callbacks.",
    ["phase"],
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 3600),
)
EVALUATIONS = Counter("gradmill_worker_evaluations", "Reward evaluations spent on estimates.")
FUSED_JOBS = Counter("gradmill_worker_fused_jobs", "Jobs computed in a batch with others.")
REDELIVERIES = Counter("gradmill_worker_redeliveries", "Jobs taken over from a dead worker.")
CALLBACK_CALLS = Counter(
    "gradmill_worker_callback_calls", "Callback attempts: ok, retried or failed.", ["outcome"]
)


def count_evaluations(reply: Reply) -> None:
    spent = reply["diagnostics"]["evaluations"]
    EVALUATIONS.inc(spent if isinstance(spent, int) else int(spent.sum()))
