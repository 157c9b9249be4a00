"""The routes under /v1/studies."""

import time
from functools import partial

from gradmill_protocol import requests
from gradmill_protocol.studies.study import Added, Study
from gradmill_protocol.validation import studies as validation
from gradmill_protocol.wire import study_replies as replies
from gradmill_queue.studies import Address
from gradmill_service.backend import Backend, Routes
from gradmill_service.exchange import Exchange
from gradmill_service.parameters import ONCE, PAGE, page_of, read_key, read_page
from gradmill_service.study_use import append_with_room

routes = Routes()
MOST_ROWS_PER_PAGE = 10_000
_MOST_BYTES_PER_PAGE = 2**22


@routes.add("PUT /v1/studies/{name}", replies.StudyDescription, requests.StudyRequest, (409,))
async def create_study(api: Backend, exchange: Exchange) -> None:
    """Create a study. A lasting record of the evaluations of one reward function. The same
    definition again is harmless, and another gets 409."""
    address = _address(exchange, new=True)
    definition = await exchange.read(partial(validation.read_definition, limits=api.limits))
    api.queue.studies.require_durable()
    study = await api.queue.studies.create(address, definition, shared=api.limits.shared)
    validation.check_same(study.definition, definition)
    await exchange.reply(study.describe())


@routes.add("GET /v1/studies/{name}", replies.StudyReply, errors=(429, 504))
async def get_study(api: Backend, exchange: Exchange) -> None:
    """Look at a study. Its definition, its counts of rows, and the row believed best."""
    study = await api.queue.studies.open(_address(exchange))
    best = study.rows.highest()
    if best is None or study.definition.deterministic:
        await exchange.reply(study.describe() | {"best": study.rows.document_of(best)})
    else:
        await api.serve(exchange, validation.find_best(study))


@routes.add("GET /v1/studies", replies.StudiesReply, parameters=PAGE)
async def list_studies(api: Backend, exchange: Exchange) -> None:
    """List this key's studies. Newest first, in pages."""
    page = await api.queue.studies.page(exchange.owner, *read_page(exchange))
    await exchange.reply(page_of("studies", [head.document() for head in page.items], page.next))


@routes.add("DELETE /v1/studies/{name}", status=204)
async def delete_study(api: Backend, exchange: Exchange) -> None:
    """Delete a study. With all of its rows, for good."""
    await api.queue.studies.delete(_address(exchange))
    await exchange.no_content()


@routes.add(
    "POST /v1/studies/{name}/rows", replies.StudyCounts, requests.StudyRowsRequest, (409,), ONCE
)
async def add_study_rows(api: Backend, exchange: Exchange) -> None:
    """Add evaluations to a study. From any source. They are on disk before the reply. In a
    deterministic study, a reward that contradicts a stored one gets 409, unless `replace` is
    set."""
    limits, key = api.limits, read_key(exchange)
    study, address = await _open_to_change(api, exchange)
    definition = study.definition
    added = await exchange.read(lambda body: validation.read_rows(body, definition, key, limits))

    def news(study: Study) -> Added | None:
        if new := study.news(added):
            validation.check_room(study, len(new.rewards) - len(study.replaced_by(new)), limits)
        return new

    study = await append_with_room(api.queue, address, news, len(added.rewards))
    await exchange.reply(study.counts())


@routes.add("GET /v1/studies/{name}/rows", replies.StudyRowsReply, parameters=PAGE)
async def list_study_rows(api: Backend, exchange: Exchange) -> None:
    """List a study's rows. Oldest first, in pages."""
    limit, start = read_page(exchange, MOST_ROWS_PER_PAGE)
    study = await api.queue.studies.open(_address(exchange))
    definition = study.definition
    limit = min(limit, max(_MOST_BYTES_PER_PAGE // definition.row_bytes, 1))
    rows, places = study.rows, study.listed(start or 0, limit + 1)
    shown = places[:limit]
    samples = rows.outcomes[rows.outcome_of[shown]]
    page_of_rows = partial(definition.rows_document, samples, rows.coordinates[shown])
    page = await exchange.compute(page_of_rows, len(shown) * definition.row_bytes)
    page["rewards"] = definition.sign * rows.rewards[shown]
    await exchange.reply(page | {"next": str(places[limit]) if len(places) > limit else None})


@routes.add(
    "POST /v1/studies/{name}/suggest",
    replies.SuggestReply,
    requests.SuggestRequest,
    (504,),
    needs_body=False,
)
async def suggest(api: Backend, exchange: Exchange) -> None:
    """Get the rows most worth evaluating. In search of the best reward. They are pending until they
    are added or released, so parallel callers get different ones."""
    document = await exchange.read(lambda body: body) if exchange.has_body else {}
    study, address = await _open_to_change(api, exchange)
    work = validation.read_suggest(document, study, api.limits)
    rows = study.counts()["pending"] + work.count
    check = partial(validation.check_room, rows=rows, limits=api.limits)
    await append_with_room(api.queue, address, check)
    await api.serve(exchange, work)


@routes.add("POST /v1/studies/{name}/release", replies.StudyCounts, requests.ReleaseRequest)
async def release_suggestions(api: Backend, exchange: Exchange) -> None:
    """Give back suggested rows. They are no longer pending, and may be suggested again."""
    study, address = await _open_to_change(api, exchange)
    definition, limits = study.definition, api.limits
    pending = study.pending(time.time())
    named = await exchange.read(lambda body: validation.read_release(body, definition, limits))
    samples = pending if named is None else named
    study = await api.queue.studies.append(
        address, lambda study: study.releasable(samples), len(samples)
    )
    await exchange.reply(study.counts())


async def _open_to_change(api: Backend, exchange: Exchange) -> tuple[Study, Address]:
    """A study that is about to change, and an address that will find no other."""
    address = _address(exchange)
    study = await api.queue.studies.open(address)
    api.queue.studies.require_durable()
    return study, address._replace(study_id=study.head.id)


def _address(exchange: Exchange, *, new: bool = False) -> Address:
    return Address(exchange.owner, exchange.name_of("study", new=new))
