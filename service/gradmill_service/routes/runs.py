"""The routes under /v1/runs."""

from gradmill_protocol.runs import signal_of, summary_of
from gradmill_protocol.wire.replies import RunReply, RunsPage, RunStep, RunStepsPage
from gradmill_protocol.work.state import open_state
from gradmill_protocol.work.terms import learned_scopes
from gradmill_service.backend import Backend, Routes
from gradmill_service.exchange import Exchange
from gradmill_service.parameters import PAGE, page_of, read_page

routes = Routes()
_UNKNOWN = dict.fromkeys(RunStep.model_fields)


@routes.add("GET /v1/runs", RunsPage, parameters=PAGE)
async def list_runs(api: Backend, exchange: Exchange) -> None:
    """List this key's training runs. As summaries, newest first, in pages. A request with `run`
    creates one."""
    runs, following = await api.queue.runs.page(exchange.owner, *read_page(exchange))
    await exchange.reply(page_of("runs", list(map(summary_of, runs)), following))


@routes.add("GET /v1/runs/{name}", RunReply)
async def get_run(api: Backend, exchange: Exchange) -> None:
    """Look at a training run. Its summary, and with terms the scopes that it has learned."""
    found = await api.queue.runs.open(exchange.owner, exchange.name_of("run"))
    document, state = summary_of(found.run), found.state
    if state and any("expected_terms" in step for step in found.run.recent):
        read = exchange.compute(lambda: learned_scopes(open_state(state.decode())), len(state))
        document["scopes"] = await read
    await exchange.reply(document)


@routes.add("GET /v1/runs/{name}/steps", RunStepsPage, parameters=PAGE)
async def list_run_steps(api: Backend, exchange: Exchange) -> None:
    """List a training run's steps. Oldest first, in pages. Old steps are merged. A step's number
    serves as a `cursor`."""
    limit, after = read_page(exchange)
    steps = await api.queue.runs.steps(exchange.owner, exchange.name_of("run"), after or 0)
    shown = [_UNKNOWN | step | {"signal": signal_of([step])} for step in steps[:limit]]
    await exchange.reply(
        page_of("steps", shown, steps[limit - 1]["step"] if steps[limit:] else None)
    )


@routes.add("DELETE /v1/runs/{name}", status=204)
async def delete_run(api: Backend, exchange: Exchange) -> None:
    """Delete a training run. With its steps and its state, for good."""
    await api.queue.runs.delete(exchange.owner, exchange.name_of("run"))
    await exchange.no_content()
