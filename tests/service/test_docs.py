"""The reference pages name everything, and their examples are true."""

import json
import re
from pathlib import Path

import pytest

from gradmill_cli.environment import LogSettings
from gradmill_protocol.wire.limits import Limits
from gradmill_queue.settings import QueueSettings
from gradmill_service.openapi import build_document
from gradmill_service.routes import OPERATIONS
from gradmill_service.settings import ServiceSettings
from gradmill_worker.settings import WorkerSettings
from testbed.callbacks import CallbackServer
from tests.service.wire import JSON, post, reply

ROOT = Path(__file__).parents[2]
API = "".join(
    (ROOT / "docs" / page).read_text()
    for page in ("api.md", "rollouts.md", "runs.md", "simulators.md", "studies.md")
)
DEPLOYMENT = (ROOT / "docs/deployment.md").read_text()
EXAMPLES = re.findall(r"```http\nPOST (\S+)\n(.*?)```\n```json\n(.*?)```", API, re.DOTALL)


def assert_holds(answer, shown):
    """The page may leave fields out, and rounds to six places. Python 3.13 renamed a title."""
    if isinstance(shown, dict):
        for name in shown.keys() - {"title"}:
            assert_holds(answer[name], shown[name])
    elif isinstance(shown, list):
        for pair in zip(answer, shown, strict=True):
            assert_holds(*pair)
    else:
        assert answer == pytest.approx(shown, abs=1e-6)


def test_the_examples_get_the_replies_shown(embedded):
    assert len(EXAMPLES) == API.count("```http")
    for path, request, shown in EXAMPLES:
        answer = embedded.http.post(path, content=request, headers=JSON).json()
        assert_holds(answer, json.loads(shown))


def json_block(start):
    return json.loads(re.search(rf"```json\n({re.escape(start)}.*?)```", API, re.DOTALL)[1])


def test_a_callback_gets_a_call_like_the_one_shown_and_may_give_that_answer(embedded):
    shown, answer = json_block('{"id"'), json_block('{"rewards"')
    request = {"logits": [[0, 0, 0]] * 2, "estimator": "rloo", "samples": 4, "seed": 1}
    with CallbackServer(lambda call: answer) as server:
        estimate = reply(post(embedded, "/v1/estimate", request | {"reward": {"url": server.url}}))
    (call,) = server.calls
    assert call.body | {"id": shown["id"], "samples": shown["samples"]} == shown
    assert [len(row) for row in call.body["samples"]] == [len(row) for row in shown["samples"]]
    assert re.sub(r"\w", "x", call.body["id"]) == re.sub(r"\w", "x", shown["id"])
    assert estimate["expected_reward"] == pytest.approx(sum(answer["rewards"]) / 4)


def test_the_mixed_distribution_has_the_sizes_shown(embedded):
    logits, sample = re.search(r"= (\d+) logits, and a sample looks like `(.*?)`", API).groups()
    request = {"logits": [0] * int(logits), "distribution": json_block('{"name": "mixed"')}
    ask = reply(post(embedded, "/v1/ask", request))
    assert len(ask["samples"][0]) == len(json.loads(sample))
    embedded.http.delete(f"/v1/asks/{ask['id']}")


def test_partial_tells_get_the_answers_shown(embedded):
    request = {"logits": [0, 1, 0.5], "estimator": "rloo", "samples": 4, "seed": 1}
    ask = reply(post(embedded, "/v1/ask", request))
    page = re.sub(r"\bID\b", json.dumps(ask["id"]), (ROOT / "docs/failures.md").read_text())
    *partial, last = re.findall(r"^POST /v1/tell +(.*?) +-> +(\d+),? (.*)", page, re.MULTILINE)
    assert partial
    for tell, status, shown in partial:
        assert reply(post(embedded, "/v1/tell", json.loads(tell)), int(status)) == json.loads(shown)
    finished = reply(post(embedded, "/v1/tell", json.loads(last[0])), int(last[1]))
    assert finished["diagnostics"]["missing"] == 1


def test_the_first_table_leads_to_every_endpoint():
    index = API[: API.index("\n## ")]
    assert [o.path for o in OPERATIONS if f"`{o.method} {o.path}`" not in index] == []


def test_every_endpoint_and_field_is_named():
    schemas = json.dumps(build_document(needs_key=True)["components"]["schemas"])
    fields = set()
    json.loads(schemas, object_hook=lambda part: fields.update(part.get("properties", ())) or part)
    assert "behavior_log_probs" in fields
    assert [field for field in fields if not re.search(rf'[`".]{field}[`"]', API)] == []
    assert [o.path for o in OPERATIONS if f"`{o.method} {o.path}`" not in API] == []


def test_every_error_code_is_listed():
    files = [*(ROOT / "service").rglob("*.py"), *(ROOT / "workers").rglob("*.py")]
    codes = {c for file in files for c in re.findall(r'\bcode ?= ?"(\w+)"', file.read_text())}
    only_base_classes = {"forbidden", "unavailable"}
    assert {code for code in codes if f"`{code}`" not in API} == only_base_classes


def test_every_setting_is_listed_and_no_other():
    kinds = (ServiceSettings, QueueSettings, LogSettings, WorkerSettings)
    settings = {name.upper() for kind in kinds for name in kind.model_fields}
    assert set(re.findall(r"GRADMILL_(\w+)", API + DEPLOYMENT)) == settings | {"API_KEY"}


@pytest.mark.parametrize(("name", "default"), list(Limits()))
def test_each_limit_is_stated_with_its_default(name, default):
    stated = re.search(rf"`GRADMILL_{name.upper()}` \| (.*?) \|", API)[1]
    assert stated in (
        str(default),
        f"2^{default.bit_length() - 1}" if default.bit_count() == 1 else None,
        f"{default / 2**20:g} MiB",
        f"{default / 2**30:g} GiB",
        f"{default / 86_400:g} days",
    )
