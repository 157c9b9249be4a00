"""Running requests straight through validation and the engine, on CUDA when there is one."""

import torch

from gradmill_engine import Answer, Question, estimate_from_tables, select_device, start_estimation
from gradmill_protocol.validation import read_ask, read_estimate
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work import stored
from testbed.wire import on_the_wire

torch.set_num_threads(1)
DEVICE = select_device("auto")
# The tests repeat a problem thousands of times in one ask.
LIMITS = Limits(max_ask_rows=2**26, max_ask_elements=2**32)
# So that no test depends on chance for want of a seed.
_SEEDED = {"seed": 0}


def validated(request):
    return read_estimate(on_the_wire(_SEEDED | request), LIMITS)


def from_tables(request, blocks_per_chunk=None):
    return estimate_from_tables([validated(request)], DEVICE, blocks_per_chunk)[0]


def as_answer(answer):
    """From rewards, or a pair of rewards and gradients."""
    return Answer(*answer) if isinstance(answer, tuple) else Answer(answer)


def asked_by(run, answered=()):
    """Tell a run these (question, answer) pairs, and return all that it can ask after them, after a
    round trip through storage."""
    run.answered.extend((question, as_answer(answer)) for question, answer in answered)
    while run.advance():
        pass
    return [stored.unpack(stored.pack(question), Question) for question in run.asked]


def questions_of(request):
    """The validated ask, and its questions."""
    estimate = read_ask(on_the_wire(_SEEDED | request), LIMITS).estimate
    return estimate, asked_by(start_estimation([estimate], DEVICE))


def reply_from(estimate, answered, plan=None):
    """The reply of a new run that is told these (question, answer) pairs."""
    run = start_estimation([estimate], DEVICE, plan=plan)
    asked_by(run, answered)
    return run.replies()[0]


def from_function(request, reward):
    """Ask in one run and tell in another. `reward(question)` returns rewards, or a pair of
    rewards and gradients."""
    estimate, questions = questions_of(request)
    return reply_from(estimate, [(question, reward(question)) for question in questions])
