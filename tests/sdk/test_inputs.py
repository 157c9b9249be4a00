"""What callers pass, and what goes on the wire."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from gradmill import InvalidRequest
from gradmill.documents import as_array
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import read_tensor
from tests.sdk.scripted import Scripted

VALUES = [[0.0, 1.0, 2.0], [3.0, 4.0, 6.0]]
TRANSPOSED = np.transpose(VALUES).tolist()
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

FORMS = {
    "lists": (lambda: VALUES, "float64"),
    "tuples": (lambda: tuple(map(tuple, VALUES)), "float64"),
    "list of arrays": (lambda: list(np.float32(VALUES)), "float32"),
    "lists of numpy scalars": (lambda: [list(row) for row in np.float32(VALUES)], "float64"),
    "list of tensors": (lambda: list(torch.tensor(VALUES, requires_grad=True)), "float32"),
    "float16": (lambda: np.float16(VALUES), "float16"),
    "int16": (lambda: np.int16(VALUES), "float64"),
    "uint64": (lambda: np.uint64(VALUES), "float64"),
    "longdouble": (lambda: np.longdouble(VALUES), "float64"),
    "big-endian": (lambda: np.array(VALUES, ">f4"), "float32"),
    "objects": (lambda: np.array(VALUES, object), "float64"),
    "transposed array": (lambda: np.float32(TRANSPOSED).T, "float32"),
    "reversed array": (lambda: np.array(VALUES[::-1])[::-1], "float64"),
    "transposed tensor": (lambda: torch.tensor(TRANSPOSED, requires_grad=True).T, "float32"),
    "bfloat16": (lambda: torch.tensor(TRANSPOSED, requires_grad=True).bfloat16().T, "bfloat16"),
    "float8": (lambda: torch.tensor(VALUES).to(torch.float8_e4m3fn), "float32"),
    "int64 tensor": (lambda: torch.tensor(VALUES).long(), "int64"),
    "sparse": (lambda: torch.tensor(VALUES).to_sparse(), "float32"),
    "cuda": (lambda: torch.tensor(VALUES, device="cuda").bfloat16(), "bfloat16"),
}


@pytest.mark.parametrize("form", [pytest.param(f, marks=CUDA) if f == "cuda" else f for f in FORMS])
def test_every_form_of_tensor_is_packed_with_its_values(form):
    make, dtype = FORMS[form]
    client = Scripted()
    client.estimate(make(), table=make())
    for tensor in (client.sent["logits"], client.sent["reward"]["table"]):
        assert tensor["dtype"] == dtype
        assert read_tensor(tensor, "tensor", Limits()).tolist() == VALUES


def test_options_and_labels_may_hold_arrays():
    client = Scripted()
    client.estimate(
        [[0, 0]],
        url="http://127.0.0.1:1/",
        sizes=np.array([1, 1]),
        samples=np.int64(8),
        temperature=torch.tensor(0.5),
        estimator={"name": "relax", "tau": np.float32(0.25)},
        problem_ids=np.array(["Zoë"]),
        context={"table": np.arange(2), "values": [1, 2]},
    )
    assert {name: value for name, value in client.sent.items() if name != "logits"} == {
        "diagnostics": "compact",
        "sizes": [1, 1],
        "samples": 8,
        "temperature": 0.5,
        "estimator": {"name": "relax", "tau": 0.25},
        "problem_ids": ["Zoë"],
        "reward": {"url": "http://127.0.0.1:1/", "context": {"table": [0, 1], "values": [1, 2]}},
    }


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        ([0, True], r"logits\[1\] is a boolean"),
        ([0, None], "action_mask"),
        ([0, float("nan")], r"logits\[1\] is NaN"),
        ([], "empty"),
        (np.zeros(0), "at least 1"),
        ([[0, 0], [0, 0, 0]], "sizes"),
        ([np.zeros(2), np.zeros(3)], "sizes"),
        (np.array(["0", "1"]), r"logits\[0\] is text"),
        (np.array([True, False]), "bool"),
        (np.ma.masked_equal([0.0, 1.0, 2.0], 1), r"logits\[1\] is null.*action_mask"),
        (np.array([1j, 0]), "real numbers"),
        ({0.0, 1.0}, None),
        (object(), "cannot be encoded"),
        ([0, 10**400], "cannot be encoded"),
    ],
)
def test_bad_logits_get_a_message_that_names_the_cause(client, logits, words):
    with pytest.raises(InvalidRequest, match=words):
        client.estimate(logits, table=[1, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "exactly one of"),
        ({"table": [1, 2], "sampels": 4}, "Did you mean 'samples'"),
        ({"tabel": [1, 2]}, "Did you mean 'table'"),
        ({"reward": len, "determinstic": True}, "Did you mean 'deterministic'"),
        ({"table": [1, 2], "deadline_s": "soon"}, "deadline_s"),
        ({"table": [1, 2], "deadline_s": float("inf")}, "deadline_s"),
        ({"reward": [1, 2]}, "table="),
        ({"reward": len, "table": [1, 2]}, "table= does not go"),
    ],
)
def test_bad_arguments_get_a_message_that_names_the_hint(client, arguments, words):
    with pytest.raises(InvalidRequest, match=words):
        client.estimate([0, 0], **arguments)


def test_a_masked_entry_is_missing_and_never_the_number_under_it(client):
    with pytest.raises(InvalidRequest, match=r"rewards\[0\] is null"):
        client.estimate([0, 0], reward=lambda samples: np.ma.masked_less(samples, 2))
    padded = np.ma.masked_equal([[1, 1], [0, -1]], -1)
    with pytest.raises(InvalidRequest, match="episode 1"):
        client.rollouts(padded)
    assert client.rollouts(padded, lengths=[2, 1]).advantages.tolist() == [[2, 1], [-2, 0]]


def test_importing_the_sdk_loads_nothing_slow_and_every_name_can_be_had():
    slow = {"torch", "fastapi", "aiohttp", "redis", "asyncio", "tqdm", "http.server"}
    code = f"import sys, gradmill; print({slow} & {{*sys.modules}}); from gradmill import *"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_list_of_one_element_tensors_keeps_its_last_axis():
    assert as_array([torch.tensor([1.0]), torch.tensor([2.0])], "logits").shape == (2, 1)
