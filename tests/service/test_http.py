"""HTTP as real clients speak it, and as it breaks."""

import json
import re
import urllib.error
import urllib.request

import pytest

from testbed.processes import wait_until
from tests.service.wire import (
    JSON,
    THREE_ARMS,
    THREE_ARMS_GRADIENT,
    connection,
    head,
    post,
    problem,
    read_reply,
    reply,
)

BODY = json.dumps(THREE_ARMS).encode()
CHUNKED = head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")


def assert_served(sock):
    status, answer = read_reply(sock)
    assert status == 200, answer
    assert answer["gradient"] == pytest.approx(THREE_ARMS_GRADIENT, abs=1e-6)


@pytest.mark.parametrize(
    ("path", "hint"), [("/estimate", "/v1/estimate"), ("/v1/ask/", "/v1/ask"), ("/v1", "/docs")]
)
def test_an_unknown_path_is_404_with_a_pointer(embedded, path, hint):
    assert hint in problem(post(embedded, path, THREE_ARMS), 404, "not_found")


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/v1/estimate", "POST"),
        ("OPTIONS", "/v1/estimate", "POST"),
        ("PUT", "/v1/jobs/abc", "DELETE, GET, HEAD"),
        ("POST", "/openapi.json", "GET, HEAD"),
    ],
)
def test_another_method_is_405(embedded, method, path, allowed):
    response = embedded.http.request(method, path)
    problem(response, 405, "method_not_allowed")
    assert response.headers["allow"] == allowed


@pytest.mark.parametrize(
    "headers",
    [
        {},
        # What a web page may send to another origin without asking first.
        {"Content-Type": "text/plain"},
        {"Content-Type": "text/plain; application/json"},
        {"Content-Type": "application/x-www-form-urlencoded"},
        {"Content-Type": "multipart/form-data"},
        {"Content-Type": "application/msgpack-seq"},
        JSON | {"Content-Encoding": "gzip"},
    ],
    ids=str,
)
def test_only_two_content_types_are_read(embedded, headers):
    response = embedded.http.post("/v1/estimate", content=BODY, headers=headers)
    problem(response, 415, "unsupported_media_type")


@pytest.mark.parametrize("path", ["/", "/health/live"])
@pytest.mark.parametrize("then", ["keep-alive", "close"])
def test_head_gets_the_headers_alone(embedded, path, then):
    response = embedded.http.head(path, headers={"Connection": then}, timeout=30)
    assert (response.status_code, response.content) == (200, b"")


def test_a_chunked_body_is_served(embedded):
    response = embedded.http.post("/v1/estimate", content=iter([BODY[:9], BODY[9:]]), headers=JSON)
    assert reply(response)["estimator"] == "exact"


def test_an_offer_of_http2_is_declined_and_the_body_kept(embedded):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    with connection(embedded, head(len(BODY), *offer) + BODY) as sock:
        assert_served(sock)
        sock.sendall(head(len(BODY), *offer))
        sock.sendall(BODY)
        assert_served(sock)


def test_a_client_that_expects_100_is_invited_or_refused_before_it_sends(embedded):
    with connection(embedded, head(len(BODY), "Expect: 100-continue")) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        sock.sendall(BODY)
        assert_served(sock)
    with connection(embedded, head(2**40, "Expect: 100-continue")) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 413")


def test_a_client_that_sends_everything_first_still_reads_the_refusal(embedded):
    request = urllib.request.Request(f"{embedded.url}/v1/estimate", bytes(65 * 2**20), JSON)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert json.load(refusal.value)["code"] == "body_too_large"


@pytest.mark.parametrize(
    "broken",
    [
        b"hello\r\n\r\n",
        head("many"),
        head(-1),
        head(2**70),
        pytest.param(head("0" * 5000), id="zeros"),
        CHUNKED + b"no size\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
    ],
)
def test_broken_http_gets_a_problem_document(embedded, broken):
    with connection(embedded, broken) as sock:
        status, document = read_reply(sock)
    assert (status, document["code"]) == (400, "unreadable_body")


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
@pytest.mark.parametrize("size", [70_000, 2**24])
def test_headers_are_bounded(embedded, size, ending):
    with connection(embedded, b"GET /health/live HTTP/1.1\r\nX: " + b"x" * size + ending) as sock:
        status, document = read_reply(sock)
    assert (status, document["code"]) == (431, "headers_too_large")


def test_a_long_url_is_told_the_bound(embedded):
    with connection(embedded, head(0, path="/" + "x" * 70_000)) as sock:
        status, document = read_reply(sock)
    assert (status, document["code"]) == (431, "headers_too_large")


def test_a_trailer_does_not_replace_a_header(embedded):
    chunks = b"%x\r\n%s\r\n0\r\nContent-Type: text/plain\r\n\r\n" % (len(BODY), BODY)
    with connection(embedded, CHUNKED + chunks) as sock:
        assert_served(sock)


def test_trailers_are_bounded(embedded):
    start = CHUNKED + b"1\r\n{\r\n0\r\nX: "
    with connection(embedded, start) as sock, pytest.raises(ConnectionError):
        sock.sendall(b"x" * 2**26)


@pytest.mark.parametrize("broken", [b"hello\r\n\r\n", CHUNKED + b"no size\r\n"])
@pytest.mark.parametrize(("sent", "served"), [(1, 1), (3, 3), (100, 17)])
def test_pipelined_requests_are_answered_in_order_up_to_a_bound(embedded, sent, served, broken):
    requests = [head(len(BODY), f"X-Request-ID: {n}") + BODY for n in range(sent)]
    with connection(embedded, b"".join(requests) + broken) as sock:
        replies = sock.makefile("rb").read()
    assert re.findall(rb"x-request-id: (\d+)", replies) == [b"%d" % n for n in range(served)]
    assert replies.count(b"HTTP/1.1 ") == replies.count(b'"gradient"') == served


def test_a_hang_up_stops_the_work_while_another_request_waits_behind_it(embedded, stuck_callback):
    body = json.dumps({"logits": [0, 0], "reward": {"url": stuck_callback.url}}).encode()
    with connection(embedded, head(len(body)) + body + head(len(BODY)) + BODY):
        wait_until(lambda: stuck_callback.in_flight)
    wait_until(lambda: not stuck_callback.in_flight)


def test_a_request_id_is_kept_only_if_it_is_plain(embedded):
    def returned(given):
        return embedded.http.get("/nothing", headers=given).headers["x-request-id"]

    assert returned({"X-Request-ID": "step-17.a"}) == "step-17.a"
    made = {returned(given) for given in ({}, {"X-Request-ID": '" x'}, {"X-Request-ID": "x" * 65})}
    assert [len(request_id) for request_id in made] == [16, 16, 16]


def test_large_headers_of_a_valid_request_are_refused_too(embedded):
    response = embedded.http.get("/health/live", headers={"X": "x" * 66_000})
    problem(response, 431, "headers_too_large")
