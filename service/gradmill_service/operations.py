"""The table of operations, from which both the routes and the OpenAPI document are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from gradmill_protocol.requests.estimates import (
    AskRequest,
    CompareRequest,
    EstimateRequest,
    TellRequest,
)
from gradmill_protocol.requests.rollouts import PpoRequest, RolloutsRequest
from gradmill_protocol.requests.studies import (
    ReleaseRequest,
    StudyRequest,
    StudyRowsRequest,
    SuggestRequest,
)
from gradmill_protocol.wire import replies, run_replies, study_replies
from gradmill_service import examples, runs, studies
from gradmill_service.endpoints import LONGEST_IDEMPOTENCY_KEY, LONGEST_WAIT_S, Endpoints
from gradmill_service.exchange import Exchange
from gradmill_service.paging import PAGE_PARAMETERS

_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_NAME = _ID | {"name": "name", "description": "Any text of up to 128 characters."}
_WAIT = {
    "name": "wait",
    "in": "query",
    "description": f"Seconds to wait for the job to end. More counts as {LONGEST_WAIT_S}.",
    "schema": {"type": "number", "minimum": 0, "default": 0},
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat of the request with the same key changes nothing further.",
    "schema": {"type": "string", "minLength": 1, "maxLength": LONGEST_IDEMPOTENCY_KEY},
}
_WAITING = (503, 504)
_CALLING = (502, *_WAITING)


class HealthReply(BaseModel):
    status: Literal["live", "ready"]


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[Endpoints, Exchange], Awaitable[None]]
    summary: str
    description: str
    reply: type[BaseModel] | None
    """None for plain text."""
    request: type[BaseModel] | None = None
    examples: dict[str, Any] = field(default_factory=dict)
    needs_body: bool = True
    parameters: tuple[dict[str, Any], ...] = ()
    status: int = 200
    unfinished: type[BaseModel] | None = None
    """The reply with status 202, where a 200 needs a further request."""
    errors: tuple[int, ...] = ()
    """Statuses besides those that any operation, or any body, can get."""

    @property
    def name(self) -> str:
        return self.handler.__name__


OPERATIONS = (
    Operation(
        "POST",
        "/v1/estimate",
        Endpoints.estimate,
        "Estimate a gradient",
        "The gradient of the expected reward with respect to the logits, with its error bars. "
        "The reward is a table, a sum of tables, or a callback. Hanging up stops the work.",
        replies.EstimateReply,
        EstimateRequest,
        examples.ESTIMATES,
        errors=(409, *_CALLING),
    ),
    Operation(
        "POST",
        "/v1/ask",
        Endpoints.ask,
        "Get the rows that need a reward",
        "The first half of an estimate, for a caller that cannot host a callback. "
        "Compute one reward for each row, and send them to `/v1/tell`.",
        replies.AskReply,
        AskRequest,
        examples.ASKS,
        errors=(409, *_WAITING),
    ),
    Operation(
        "POST",
        "/v1/tell",
        Endpoints.tell,
        "Turn an ask's rewards into a gradient",
        "Repeating a tell returns the same reply, and other rewards get 409. "
        "A tell that was refused can be corrected and sent again. With `rows` it answers only "
        "those, and gets 202 until all have a reward. With `precision`, a 202 may hold the next "
        "round as `ask`.",
        replies.EstimateReply,
        TellRequest,
        examples.TELLS,
        unfinished=replies.TellProgress,
        errors=(404, 409, *_WAITING),
    ),
    Operation(
        "GET",
        "/v1/asks",
        Endpoints.list_asks,
        "List the open asks",
        "This key's asks that wait for a tell, newest first.",
        replies.AsksPage,
        parameters=PAGE_PARAMETERS,
        errors=(422, 503),
    ),
    Operation(
        "DELETE",
        "/v1/asks/{id}",
        Endpoints.delete_ask,
        "Delete an ask",
        "Frees an ask that will not be told, with any rows that were.",
        None,
        parameters=(_ID,),
        status=204,
        errors=(404, 503),
    ),
    Operation(
        "POST",
        "/v1/rollouts",
        Endpoints.rollouts,
        "Get advantages for played episodes",
        "With `logits` and `actions`, the reply also holds the policy gradient of each step.",
        replies.RolloutsReply,
        RolloutsRequest,
        examples.ROLLOUTS,
        errors=_WAITING,
    ),
    Operation(
        "POST",
        "/v1/ppo",
        Endpoints.ppo,
        "Get the PPO gradient of a minibatch",
        "The clipped objective, with an exact entropy bonus and KL penalty.",
        replies.PpoReply,
        PpoRequest,
        examples.MINIBATCHES,
        errors=_WAITING,
    ),
    Operation(
        "POST",
        "/v1/compare",
        Endpoints.compare,
        "Rank estimators on a request",
        "Runs each estimator `repeats` times at equal `samples`, and lists the best first.",
        replies.CompareReply,
        CompareRequest,
        examples.COMPARISONS,
        errors=_CALLING,
    ),
    Operation(
        "POST",
        "/v1/jobs",
        Endpoints.submit_job,
        "Start an estimate in the background",
        "Takes what `/v1/estimate` takes. The default deadline is a day.",
        replies.JobReply,
        EstimateRequest,
        examples.JOBS,
        parameters=(_IDEMPOTENCY_KEY,),
        status=202,
        errors=(409, 503),
    ),
    Operation(
        "POST",
        "/v1/compare/jobs",
        Endpoints.submit_comparison,
        "Start a comparison in the background",
        "Takes what `/v1/compare` takes. The job ends with a `comparison`.",
        replies.JobReply,
        CompareRequest,
        examples.COMPARISONS,
        parameters=(_IDEMPOTENCY_KEY,),
        status=202,
        errors=(409, 503),
    ),
    Operation(
        "GET",
        "/v1/jobs",
        Endpoints.list_jobs,
        "List the jobs",
        "This key's jobs, newest first, without their results.",
        replies.JobsPage,
        parameters=PAGE_PARAMETERS,
        errors=(422, 503),
    ),
    Operation(
        "POST",
        "/v1/jobs/{id}/resume",
        Endpoints.resume_job,
        "Resume a job",
        "Queues a failed or cancelled job again. It calls back only for rows that have no answer.",
        replies.JobReply,
        parameters=(_ID,),
        status=202,
        errors=(404, 409, 413, 429, 503),
    ),
    Operation(
        "GET",
        "/v1/jobs/{id}",
        Endpoints.get_job,
        "Look at a job",
        "Its status and progress, and once it has ended, its `result` or `error`.",
        replies.JobReply,
        parameters=(_ID, _WAIT),
        errors=(404, 422, 429, 503),
    ),
    Operation(
        "DELETE",
        "/v1/jobs/{id}",
        Endpoints.cancel_job,
        "Cancel a job",
        "Stops its work and its callbacks. A job that has ended stays as it is.",
        replies.JobReply,
        parameters=(_ID,),
        errors=(404, 503),
    ),
    Operation(
        "PUT",
        "/v1/studies/{name}",
        studies.create_study,
        "Create a study",
        "A lasting record of the evaluations of one reward function. The same definition again "
        "is harmless, and another gets 409.",
        study_replies.StudyDescription,
        StudyRequest,
        examples.STUDIES,
        parameters=(_NAME,),
        errors=(404, 409, 503),
    ),
    Operation(
        "POST",
        "/v1/studies/{name}/suggest",
        studies.suggest,
        "Get the rows most worth evaluating",
        "In search of the best reward. They are pending until they are added or released, so "
        "parallel callers get different ones.",
        study_replies.SuggestReply,
        SuggestRequest,
        examples.SUGGESTIONS,
        needs_body=False,
        parameters=(_NAME,),
        errors=(404, *_WAITING),
    ),
    Operation(
        "POST",
        "/v1/studies/{name}/rows",
        studies.add_study_rows,
        "Add evaluations to a study",
        "From any source. They are on disk before the reply. In a deterministic study, a reward "
        "that contradicts a stored one gets 409, unless `replace` is set.",
        study_replies.StudyCounts,
        StudyRowsRequest,
        examples.STUDY_ROWS,
        parameters=(_NAME, _IDEMPOTENCY_KEY),
        errors=(404, 409, 503),
    ),
    Operation(
        "POST",
        "/v1/studies/{name}/release",
        studies.release_suggestions,
        "Give back suggested rows",
        "They are no longer pending, and may be suggested again.",
        study_replies.StudyCounts,
        ReleaseRequest,
        examples.RELEASES,
        parameters=(_NAME,),
        errors=(404, 503),
    ),
    Operation(
        "GET",
        "/v1/studies/{name}",
        studies.get_study,
        "Look at a study",
        "Its definition, its counts of rows, and the row believed best.",
        study_replies.StudyReply,
        parameters=(_NAME,),
        errors=(404, 422, 429, *_WAITING),
    ),
    Operation(
        "GET",
        "/v1/studies/{name}/rows",
        studies.list_study_rows,
        "List a study's rows",
        "Oldest first, in pages.",
        study_replies.StudyRowsReply,
        parameters=(_NAME, *PAGE_PARAMETERS),
        errors=(404, 422, 503),
    ),
    Operation(
        "GET",
        "/v1/studies",
        studies.list_studies,
        "List this key's studies",
        "Newest first, in pages.",
        study_replies.StudiesReply,
        parameters=PAGE_PARAMETERS,
        errors=(422, 503),
    ),
    Operation(
        "DELETE",
        "/v1/studies/{name}",
        studies.delete_study,
        "Delete a study",
        "With all of its rows, for good.",
        None,
        parameters=(_NAME,),
        status=204,
        errors=(404, 422, 503),
    ),
    Operation(
        "GET",
        "/v1/runs",
        runs.list_runs,
        "List this key's training runs",
        "As summaries, newest first, in pages. A request with `run` creates one.",
        run_replies.RunsPage,
        parameters=PAGE_PARAMETERS,
        errors=(422, 503),
    ),
    Operation(
        "GET",
        "/v1/runs/{name}",
        runs.get_run,
        "Look at a training run",
        "Its summary, and with terms the scopes that it has learned.",
        run_replies.RunReply,
        parameters=(_NAME,),
        errors=(404, 422, 503),
    ),
    Operation(
        "GET",
        "/v1/runs/{name}/steps",
        runs.list_run_steps,
        "List a training run's steps",
        "Oldest first, in pages. Old steps are merged. A step's number serves as a `cursor`.",
        run_replies.RunStepsPage,
        parameters=(_NAME, *PAGE_PARAMETERS),
        errors=(404, 422, 503),
    ),
    Operation(
        "DELETE",
        "/v1/runs/{name}",
        runs.delete_run,
        "Delete a training run",
        "With its steps and its state, for good.",
        None,
        parameters=(_NAME,),
        status=204,
        errors=(404, 422, 503),
    ),
    Operation(
        "GET",
        "/v1/estimators",
        Endpoints.estimators,
        "List the estimators",
        "What each one serves and needs, its options and its paper.",
        replies.EstimatorsReply,
    ),
    Operation(
        "GET",
        "/v1/callback-secret",
        Endpoints.callback_secret,
        "Get the secret that signs this key's callbacks",
        "A reward server checks calls with it. On a server with several keys, each has its own.",
        replies.CallbackSecretReply,
        errors=(404,),
    ),
    Operation(
        "GET",
        "/health/live",
        Endpoints.live,
        "Check that the process answers",
        "Says nothing about the queue or the workers.",
        HealthReply,
    ),
    Operation(
        "GET",
        "/health/ready",
        Endpoints.ready,
        "Check that a request would be served",
        "200 when the queue answers and a worker is alive, and 503 otherwise.",
        HealthReply,
        errors=(503,),
    ),
    Operation(
        "GET",
        "/metrics",
        Endpoints.metrics,
        "Read the metrics",
        "Those of this process and of the queue, in Prometheus's text format.",
        None,
    ),
)
