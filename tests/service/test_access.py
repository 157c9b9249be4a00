"""Keys, the Host check, and what logs and metrics may hold."""

import httpx
import psutil
import pytest

from gradmill_service.routes import OPERATIONS
from testbed.callbacks import CallbackServer
from testbed.processes import Api, wait_until
from tests.service.wire import THREE_ARMS, metric, post, problem, reply

FIRST, SECOND = "first-key-5f1c", "second-key-9b7e"
AS_SECOND = {"Authorization": f"Bearer {SECOND}"}


@pytest.fixture(scope="module")
def keyed(pool):
    with Api(redis_url=pool.redis.url, api_keys=f"{FIRST}, {SECOND},", log_level="debug") as api:
        yield api


@pytest.fixture(scope="module")
def stranger(keyed):
    with httpx.Client(base_url=keyed.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"])
def test_loopback_names_are_served_without_a_key(embedded, host):
    reply(post(embedded, "/v1/estimate", THREE_ARMS, {"Host": host}))


@pytest.mark.parametrize(
    "host", ["example.test", "localhost.example.test", "127.0.0.1.example.test", "a@localhost", ""]
)
@pytest.mark.parametrize("path", ["/v1/estimators", "/metrics", "/openapi.json"])
def test_other_names_are_not(embedded, host, path):
    problem(embedded.http.get(path, headers={"Host": host}), 403, "host_not_allowed")


def test_a_key_is_good_under_any_name(keyed):
    reply(post(keyed, "/v1/estimate", THREE_ARMS, {"Host": "gradmill.example.test"}))
    reply(post(keyed, "/v1/estimate", THREE_ARMS, {"Authorization": f"bearer  {SECOND}"}))


def test_only_health_and_the_openapi_pages_need_no_key(stranger):
    for path in ("/health/live", "/health/ready", "/openapi.json", "/docs", "/redoc"):
        assert stranger.get(path).status_code == 200
    for operation in OPERATIONS:
        if not operation.path.startswith("/health/"):
            response = stranger.request(operation.method, operation.path, json=THREE_ARMS)
            problem(response, 401, "unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    "value",
    ["Bearer", f"Bearer {FIRST[:-1]}", f"Bearer {FIRST},{SECOND}", FIRST, b"Bearer \xe9\xff"],
)
def test_a_wrong_key_is_401(stranger, value):
    assert FIRST[:-1] not in problem(
        stranger.get("/metrics", headers={"Authorization": value}), 401
    )


def test_a_job_belongs_to_its_key(keyed):
    once = {"Idempotency-Key": "shared between keys"}
    job = reply(post(keyed, "/v1/jobs", THREE_ARMS, once), 202)["id"]
    problem(keyed.http.get(f"/v1/jobs/{job}", headers=AS_SECOND), 404)
    problem(keyed.http.delete(f"/v1/jobs/{job}", headers=AS_SECOND), 404)
    assert reply(post(keyed, "/v1/jobs", THREE_ARMS, once | AS_SECOND), 202)["id"] != job
    assert reply(keyed.http.get(f"/v1/jobs/{job}?wait=30"))["status"] == "succeeded"


def test_an_ask_belongs_to_its_key(keyed):
    ask = reply(post(keyed, "/v1/ask", {"logits": [0, 0], "samples": 4}))
    tell = {"id": ask["id"], "rewards": [1, 2, 3, 4]}
    problem(post(keyed, "/v1/tell", tell, AS_SECOND), 404)
    reply(post(keyed, "/v1/tell", tell))


def test_secrets_reach_no_log_error_or_metric(keyed, pool):
    secrets = [FIRST, SECOND, "wrong-key", "url-token", "header-token", "context-token", "odd-path"]
    with CallbackServer(lambda call: {"rewards": "none"}) as callback:
        reward = {
            "url": f"{callback.url}?token=url-token",
            "headers": {"X-Token": "header-token"},
            "context": "context-token",
        }
        responses = [
            post(keyed, "/v1/estimate", {"logits": [0, 0], "reward": reward}),
            post(keyed, "/v1/estimate", {"logits": [], "reward": reward}),
            post(keyed, "/v1/estimate", THREE_ARMS, {"Authorization": "Bearer wrong-key"}),
            keyed.http.get(f"/odd-path?key={FIRST}"),
            keyed.http.get("/v1/jobs/odd-path"),
            keyed.http.get("/metrics", headers={"X-Request-ID": "last"}),
        ]
    assert [response.status_code for response in responses] == [502, 422, 401, 404, 404, 200]
    wait_until(lambda: '"last"' in keyed.logs())
    written = [r.text for r in responses] + [p.logs() for p in (keyed, *pool.workers)]
    assert [secret for secret in secrets if secret in "".join(written)] == []


def test_a_request_is_logged_and_counted_under_its_id(keyed, pool):
    series = 'gradmill_api_requests_total{code="",operation="estimate",status="200"}'
    before = metric(keyed, series)
    reply(post(keyed, "/v1/estimate", THREE_ARMS, {"X-Request-ID": "traced"}))

    def traced(*processes):
        return [e for p in processes for e in p.events() if e.get("request_id") == "traced"]

    (line,) = wait_until(lambda: traced(keyed))
    assert (line["operation"], line["status"]) == ("estimate", 200)
    assert wait_until(lambda: traced(*pool.workers))[0]["job_id"] == line["job_id"]
    assert metric(keyed, series) == before + 1
    assert metric(keyed, "gradmill_queue_workers") == 2


@pytest.mark.skipif(not psutil.LINUX, reason="reads the memory map")
def test_the_api_of_a_pool_never_loads_torch(keyed, pool):
    def has_torch(process):
        return any("libtorch" in area.path for area in psutil.Process(process.pid).memory_maps())

    reply(post(keyed, "/v1/estimate", THREE_ARMS))
    assert has_torch(pool.workers[0])
    assert not has_torch(keyed)
