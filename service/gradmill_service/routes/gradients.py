"""The routes that compute while their caller waits, and the list of open asks."""

from functools import partial

from gradmill_protocol import requests, validation
from gradmill_protocol.wire import replies
from gradmill_service.backend import Backend, Routes
from gradmill_service.exchange import Exchange
from gradmill_service.parameters import PAGE, page_of, read_page
from gradmill_service.study_use import job_with_study, read_with_study

routes = Routes()


@routes.add("POST /v1/estimate", replies.EstimateReply, requests.EstimateRequest, (409, 502, 504))
async def estimate(api: Backend, exchange: Exchange) -> None:
    """Estimate a gradient. The gradient of the expected reward with respect to the logits, with its
    error bars. The reward is a table, a sum of tables, or a callback. Hanging up stops the work."""
    reader = partial(validation.read_estimate, limits=api.limits)
    work = await read_with_study(api, exchange, reader)
    await api.serve(exchange, await job_with_study(api, exchange, work))


@routes.add("POST /v1/ask", replies.AskReply, requests.AskRequest, (409, 504))
async def ask(api: Backend, exchange: Exchange) -> None:
    """Get the rows that need a reward. The first half of an estimate, for a caller that cannot host
    a callback. Compute one reward for each row, and send them to `/v1/tell`."""
    work = await read_with_study(api, exchange, partial(validation.read_ask, limits=api.limits))
    await api.serve(exchange, await job_with_study(api, exchange, work))


@routes.add(
    "POST /v1/tell",
    replies.EstimateReply,
    requests.TellRequest,
    (404, 409, 504),
    unfinished=replies.TellProgress,
)
async def tell(api: Backend, exchange: Exchange) -> None:
    """Turn an ask's rewards into a gradient. Repeating a tell returns the same reply, and other
    rewards get 409. A tell that was refused can be corrected and sent again. With `rows` it answers
    only those, and gets 202 until all have a reward. With `precision`, a 202 may hold the next
    round as `ask`."""
    request = await exchange.read(validation.parse_tell)
    expected = await api.queue.asks.shape(request.id, exchange.owner)
    work = await exchange.compute(partial(validation.read_tell, request, expected, api.limits))
    await api.serve(exchange, work)


@routes.add("GET /v1/asks", replies.AsksPage, parameters=PAGE)
async def list_asks(api: Backend, exchange: Exchange) -> None:
    """List the open asks. This key's asks that wait for a tell, newest first."""
    asks, following = await api.queue.asks.list(exchange.owner, *read_page(exchange))
    await exchange.reply(page_of("asks", asks, following))


@routes.add("DELETE /v1/asks/{id}", status=204)
async def delete_ask(api: Backend, exchange: Exchange) -> None:
    """Delete an ask. Frees an ask that will not be told, with any rows that were."""
    await api.queue.asks.delete(exchange.path_id, exchange.owner)
    await exchange.no_content()


@routes.add("POST /v1/rollouts", replies.RolloutsReply, requests.RolloutsRequest, (504,))
async def rollouts(api: Backend, exchange: Exchange) -> None:
    """Get advantages for played episodes. With `logits` and `actions`, the reply also holds the
    policy gradient of each step."""
    work = await exchange.read(partial(validation.read_rollouts, limits=api.limits))
    await api.serve(exchange, work)


@routes.add("POST /v1/ppo", replies.PpoReply, requests.PpoRequest, (504,))
async def ppo(api: Backend, exchange: Exchange) -> None:
    """Get the PPO gradient of a minibatch. The clipped objective, with an exact entropy bonus and
    KL penalty."""
    await api.serve(exchange, await exchange.read(partial(validation.read_ppo, limits=api.limits)))


@routes.add("POST /v1/compare", replies.CompareReply, requests.CompareRequest, (502, 504))
async def compare(api: Backend, exchange: Exchange) -> None:
    """Rank estimators on a request. Runs each estimator `repeats` times at equal `samples`, and
    lists the best first."""
    work = await exchange.read(partial(validation.read_compare, limits=api.limits))
    await api.serve(exchange, work)
