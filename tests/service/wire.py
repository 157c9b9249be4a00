"""Requests as any HTTP client would write them, without the project's own codec."""

import http.client
import json
import socket
from contextlib import contextmanager

import msgspec
import numpy as np

JSON = {"Content-Type": "application/json"}
MSGPACK = {"Content-Type": "application/msgpack"}
THREE_ARMS = {"logits": [0, 1, 0.5], "reward": {"table": [1, 2, 3]}}
THREE_ARMS_GRADIENT = [-0.208845, -0.061219, 0.270064]


def packed(values, dtype="float32"):
    array = np.asarray(values, dtype)
    return {"dtype": dtype, "shape": array.shape, "data": array.tobytes()}


def unpacked(tensor):
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def post(api, path, document, headers=None):
    """Python's encoder writes NaN and -Infinity, which httpx's `json=` refuses."""
    return api.http.post(path, content=json.dumps(document), headers=JSON | (headers or {}))


def post_packed(api, path, document):
    return api.http.post(path, content=msgspec.msgpack.encode(document), headers=MSGPACK)


def reply(response, status=200):
    assert response.status_code == status, response.text[:500]
    if response.headers["content-type"] == "application/msgpack":
        return msgspec.msgpack.decode(response.content)
    assert response.headers["content-type"] == "application/json"
    return msgspec.json.decode(response.content)


def problem(response, status, code=None):
    """The detail of a short, well-formed problem document."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/problem+json"
    assert len(response.content) < 800
    document = response.json()
    resumable = {"job"} if status >= 500 else set()
    assert document.keys() - resumable == {"type", "title", "status", "code", "detail"}
    assert (document["status"], document["code"]) == (status, code or document["code"])
    return document["detail"]


def metric(api, sample):
    """The value of a line of /metrics, or 0 before its series exists."""
    lines = api.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(sample + " "))


def head(length, *more, content_type="application/json", path="/v1/estimate"):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Type: {content_type}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", *more, "", ""]).encode()


@contextmanager
def connection(api, first_bytes=b""):
    with socket.create_connection(("127.0.0.1", api.port), timeout=30) as sock:
        sock.sendall(first_bytes)
        yield sock


def read_reply(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, json.loads(response.read())
