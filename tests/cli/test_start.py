"""`gradmill serve` and `gradmill worker` refuse to start wrongly, in one line."""

import socket
import sys

import pytest

from testbed.processes import RedisServer, free_port
from tests.cli.running import message_of, run_gradmill


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_beyond_loopback_needs_a_key(gradmill, host):
    message = message_of(gradmill("serve", "--host", host, "--port", 0))
    assert "GRADMILL_API_KEYS" in message and "openssl rand" in message


def test_a_port_that_is_taken(gradmill):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = message_of(gradmill("serve", "--port", taken.getsockname()[1]))
    assert "in use" in message and "--port" in message


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_samples", "plenty"),
        ("max_body_bytes", "-123"),
        ("api_keys", "private words"),
        ("api_keys", " , "),
        ("redis_url", "http://:private@127.0.0.1"),
        ("callback_secret", "private"),
        ("log_level", "loud"),
    ],
)
def test_a_faulty_setting_is_named_without_its_value(gradmill, name, value):
    message = message_of(gradmill("serve", "--port", 0, **{name: value}))
    assert f"GRADMILL_{name.upper()}" in message
    assert value not in message and "private" not in message


@pytest.mark.parametrize(
    ("arguments", "missing", "extra"),
    [
        (["serve", "--port", 0], "gradmill_worker.running", "server"),
        (["check"], "gradmill_cli.check", "worker"),
        (["study", "--hand-over"], "gradmill_cli.study", "service"),
        (["compare", "-", "--plot", "a.png"], "gradmill_cli.compare", "plot"),
    ],
)
def test_a_missing_module_names_its_extra(gradmill, monkeypatch, arguments, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert f"pip install '.[{extra}]'" in message_of(gradmill(*arguments))


def test_a_worker_needs_redis(gradmill):
    assert "GRADMILL_REDIS_URL" in message_of(gradmill("worker"))


def test_an_absent_device(gradmill, redis_server):
    done = gradmill("worker", "--device", "cuda:99", redis_url=redis_server.url)
    assert "cuda:99" in message_of(done)


def test_a_metrics_port_that_is_taken(gradmill, redis_server):
    with socket.create_server(("127.0.0.1", port := free_port())):
        done = gradmill("worker", "--device", "cpu", redis_url=redis_server.url, metrics_port=port)
    assert "GRADMILL_METRICS_PORT" in message_of(done)


def test_a_redis_that_may_evict_is_refused():
    with RedisServer("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as redis:
        assert "noeviction" in message_of(run_gradmill("serve", "--port", 0, redis_url=redis.url))


def test_a_worker_is_refused_on_windows(gradmill, monkeypatch):
    monkeypatch.setattr("gradmill_cli.main.sys.platform", "win32")
    assert "WSL" in message_of(gradmill("worker"))


def test_the_metrics_key_must_not_be_an_api_key(gradmill):
    done = gradmill("serve", "--port", 0, api_keys="one,two", metrics_key="two")
    assert "GRADMILL_METRICS_KEY: it must differ" in message_of(done)
