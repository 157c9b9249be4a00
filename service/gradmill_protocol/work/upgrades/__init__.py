"""The steps that bring a stored record from each version to the next.

A record's type lists its steps in `upgrades`: see `stored`. Steps work on plain data and import
nothing that may be tuned, so that they give the same result in every later release.
"""

from gradmill_protocol.work.stored import Document, Upgrades
from gradmill_protocol.work.upgrades.ask_plans import plan_of_version_1
from gradmill_protocol.work.upgrades.rollouts import rollouts_of_version_1


def _reshape_rollouts(job: Document) -> Document:
    """Other work only gained fields with defaults. Its version rose too, so that an older server,
    which would ignore them and give a wrong answer, leaves the record alone."""
    if job["work"]["type"] == "rollouts":
        return job | {"work": rollouts_of_version_1(job["work"])}
    return job


def _add_plan(ask: Document) -> Document:
    for question in ask["questions"]:
        question["index"] = question.pop("step")
    return ask | {"plan": plan_of_version_1(ask["estimate"], ask["questions"])}


JOB: Upgrades = (_reshape_rollouts,)
ASK: Upgrades = (_add_plan,)
