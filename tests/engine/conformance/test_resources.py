"""Estimators stay on the logits' device, never wait for it, and keep to their stated memory.

They run on torch's meta device, whose tensors hold no data: reading one back is an error there.
"""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradmill_engine.distributions import open_distribution
from gradmill_engine.estimation.contexts import Learning
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_engine.interface import Context, Feedback, Summary
from gradmill_engine.randomness import Block, Chunk, Noise
from gradmill_protocol.validation import read_ask
from testbed.wire import on_the_wire
from tests.engine.conformance.pairs import for_pairs
from tests.support.engine import LIMITS

META = torch.device("meta")
# What the schedule allows for each element of a plan.
BYTES_PER_ELEMENT = 128
SHAPES = {"grid": (4, 30), "single": (5000,), "bits": (16,), "ranking": (50,), "subset": (50,)}
SHAPES |= dict.fromkeys(("normal", "gamma", "tanh_normal", "beta"), (8, 2))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert len({t.device for t in tensors}) <= 1, f"{operation} mixes devices"
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.held[StorageWeakRef(storage)] = storage.nbytes()
        self.held = {storage: size for storage, size in self.held.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.held.values()))
        return result


@for_pairs(
    lambda entry, problem: (
        entry.name not in ("auto", "exact")
        and problem.name != "ragged"
        and (entry.name, problem.name) not in (("ars", "single"), ("arsm", "single"))
    )
)
def test_one_chunk(name, problem, monkeypatch):
    # Draws are made on the host, so their parameters are the one thing that is read back.
    monkeypatch.setattr(torch.Tensor, "cpu", lambda on: torch.full(on.shape, 0.5, dtype=on.dtype))
    samples = 10_000 if name == "ram" else 1024
    request = {
        "logits": np.zeros(
            problem.logits.shape if problem.family == "mixed" else SHAPES.get(problem.name, 8)
        ),
        "distribution": problem.distribution,
    }
    request |= {"estimator": name, "samples": samples, "state": "new"}
    request["reward"] = {"deterministic": True, "differentiable": True}
    estimate = read_ask(on_the_wire(request), LIMITS).estimate
    method, policy, one = choose_estimator(estimate), estimate.policy, slice(0, 1)
    plan = method.plan(estimate)
    context = Context(
        distribution=open_distribution(policy, one, META),
        options=estimate.options,
        plan=plan,
        problems=np.arange(1),
        first_replicate=0,
        replicates=plan.replicates,
        samples=samples,
        deterministic=True,
        learned=Learning(method.learner, estimate, META).learned,
        learning=True,
        remembered={},
    )
    noise = Noise(Chunk(one, 0, plan.replicates, [Block(0, 0, one, plan.replicates)]), 0, META)
    with Watch() as watch:
        rows = method.ask(context, noise)
        asked = rows.samples if rows.points is None else rows.points
        rewards = torch.empty(asked.shape[:2], dtype=torch.float64, device=META)
        slopes = None if rows.points is None else torch.empty_like(asked)
        found = method.tell(context, rows, Feedback(rewards, slopes)).moments
        summary = found if isinstance(found, Summary) else found.summarise()
    assert asked.shape[1] <= samples
    assert (summary.gradient.device, summary.gradient.dtype) == (META, torch.float64)
    assert 0 < watch.peak <= BYTES_PER_ELEMENT * plan.problem_elements(policy.layout.working_size)


def test_the_watch_sees_a_tensor_on_the_wrong_device():
    with Watch(), pytest.raises(AssertionError, match="mixes devices"):
        torch.empty(3, device=META).gather(0, torch.arange(2))
