"""`make installs`: Gradmill in new environments outside the checkout, as its users install it."""

import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from gradmill import Client
from gradmill_service.page import FILES
from testbed.processes import Api, RedisServer, Worker, free_port
from tests.deployment.context import ROOT
from tests.service.wire import THREE_ARMS, THREE_ARMS_GRADIENT, post, reply

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The build that is here already, which spares a download of several gigabytes.
TORCH = f"torch=={version('torch')}"

SDK_PROGRAM = """
import sys
from gradmill import Client
client = Client(sys.argv[1])
reply = client.estimate([0.0] * 12, reward=lambda x: x.sum(1), distribution="bernoulli")
assert abs(reply.gradient - 0.25).max() < 1e-3, reply.gradient
"""
LOCAL_PROGRAM = SDK_PROGRAM.replace("Client(sys.argv[1])", "Client.local()")


def installed(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", TORCH, *requirements], check=True)
    return [folder / "bin/gradmill"]


def floors():
    """The lowest version that pyproject.toml accepts of each package that a server needs."""
    extras = PROJECT["optional-dependencies"]
    needs = map(Requirement, PROJECT["dependencies"] + extras["service"] + extras["worker"])
    return {
        f"{need.name}=={bound.version}"
        for need in needs
        for bound in need.specifier
        if bound.operator == ">=" and need.name != "torch"
    }


def check_serving(api, folder):
    answer = reply(post(api, "/v1/estimate", THREE_ARMS))
    assert answer["gradient"] == pytest.approx(THREE_ARMS_GRADIENT, abs=1e-6)
    subprocess.run([folder / "bin/python", "-I", "-c", SDK_PROGRAM, api.url], check=True)
    with Client(api.url) as client:
        study = client.study("installed", sizes=[2, 3], deterministic=True)
        study.add([[0, 1], [1, 2]], [1.0, 3.0])
        assert study.best().reward == 3 and len(study.suggest()) == 1
    for path in ("/docs", "/docs/assets/swagger-ui-bundle.js", "/openapi.json", "/metrics", *FILES):
        assert api.http.get(path).status_code == 200


def test_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with Api(command=installed(tmp_path / "env", f"{wheel}[server]")) as api:
        check_serving(api, tmp_path / "env")


def test_a_local_client_needs_the_worker_extra_and_no_more(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    install = [tmp_path / "bin/pip", "install", "--quiet"]
    python = [tmp_path / "bin/python", "-I", "-c"]
    subprocess.run([*install, ROOT], check=True)
    assert subprocess.run([*python, "import torch"], capture_output=True).returncode
    refused = subprocess.run([*python, LOCAL_PROGRAM], capture_output=True, text=True)
    assert "pip install '.[worker]'" in refused.stderr
    subprocess.run([*install, TORCH, f"{ROOT}[worker]"], check=True)
    assert subprocess.run([*python, "import fastapi"], capture_output=True).returncode
    subprocess.run([*python, LOCAL_PROGRAM], check=True)


def test_from_a_git_url(tmp_path):
    with Api(command=installed(tmp_path, f"gradmill[server] @ git+file://localhost{ROOT}")) as api:
        check_serving(api, tmp_path)


def test_with_the_lowest_versions(tmp_path):
    command = installed(tmp_path, f"{ROOT}[server]", *floors())
    with Api(command=command) as api:
        check_serving(api, tmp_path)
    with (
        RedisServer(durable=True) as redis,
        Worker(command=command, redis_url=redis.url, metrics_port=free_port()),
        Api(command=command, redis_url=redis.url) as api,
    ):
        check_serving(api, tmp_path)
