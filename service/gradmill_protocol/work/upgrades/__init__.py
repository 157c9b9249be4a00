"""The steps that bring a stored record from each version to the next.

A record's type lists its steps in `upgrades`: see `stored`. Steps work on plain data and import
nothing that may be tuned, so that they give the same result in every later release.
"""

from collections import Counter

import numpy as np

from gradmill_protocol.work.stored import Document, Upgrades
from gradmill_protocol.work.upgrades.ask_plans import plan_of_version_1


def _reshape_rollouts(job: Document) -> Document:
    """Other work only gained fields with defaults. Its version rose too, so that an older server,
    which would ignore them and give a wrong answer, leaves the record alone."""
    if job["work"]["type"] == "rollouts":
        return job | {"work": _rollouts_of_version_1(job["work"])}
    return job


def _rollouts_of_version_1(old: Document) -> Document:
    """As release 0.1.0 queued them: one episode in each row, padded up to `lengths`."""
    rewards, lengths, played = old["rewards"], old["lengths"], old["steps"]
    episodes, whole = len(rewards), rewards.ndim == 1
    new = {name: old[name] for name in ("type", "groups", "gamma", "baseline", "deadline_s")}
    new |= {"rewards": rewards, "shape": rewards.shape, "lengths": lengths}
    new["whole_episode_rewards"] = whole
    steps = None if whole else rewards.shape[1]
    if played is not None:
        steps = played["actions"].shape[1]
        new["played"] = {
            "policy": played["policy"],
            "actions": played["actions"].reshape(episodes * steps, -1),
            "shape": (episodes, steps) if played["timed"] else (episodes,),
        }
        new["behavior_log_probs"] = played["behavior_log_probs"]
    if lengths is not None and steps is not None:
        new["live"] = np.arange(steps) < lengths[:, None]
    if (values := old["values"]) is not None:
        last_values = values[np.arange(episodes), -1 if lengths is None else lengths]
        critic = {"values": values[:, :-1], "decay": old["gae_lambda"], "last_values": last_values}
        new |= {"rewards": rewards.reshape(episodes, -1), "critic": critic}
    return new


def _add_plan(ask: Document) -> Document:
    for question in ask["questions"]:
        question["index"] = question.pop("step")
    return ask | {"plan": plan_of_version_1(ask["estimate"], ask["questions"])}


def _keep_minibatches(work: Document) -> Document:
    """Of a job's work, or of an ask. Rows that were paid for were scored on the old minibatches."""
    if study := work.get("estimate", work).get("study"):
        study["renews_minibatches"] = False
    return work


def _flag_earlier_rows(ask: Document) -> Document:
    """Version 2 only counted the rows of earlier rounds that failed, or that a study knew. Flags
    on any of a problem's rows give the same counts, since the rewards had been filled in."""
    failures, earlier = Counter[int](ask.pop("earlier_missing", ())), ask.get("earlier", ())
    free = sum(len(answer[0]) for _, answer in earlier) - ask.pop("earlier_evaluations", 0)
    free *= ask.get("new_rows") is not None
    for question, answer in earlier:
        failures[question["round"]["problem"]] -= int(np.isnan(answer[0]).sum())
    for question, answer in earlier:
        problem, fills = question["round"]["problem"], answer[0].copy()
        paid = np.ones(len(fills), bool)
        rewarded = np.flatnonzero(~np.isnan(fills))
        failed, rest = np.split(rewarded, [max(failures[problem], 0)])
        answer[0][failed], paid[rest[:free]] = np.nan, False
        failures[problem], free = failures[problem] - len(failed), free - len(rest[:free])
        answer += [None, fills, paid]
    return _keep_minibatches(ask)


def _as_entry(entry: Document) -> Document:
    """A call's answer had a type of its own. A partial tell is as it was."""
    if "numbers" in entry:
        entry |= {"rows": entry["numbers"], "bookmark": entry | {"estimation": entry["run"]}}
    return entry


def _with_form(told: Document) -> Document:
    """A reply used to carry marks of its form: a key for flat tensors, and a dtype for bits."""
    reply = told["reply"]
    rows = reply.get("ask", reply)
    if bits := getattr(rows.get("samples"), "dtype", None) == np.bool_:
        rows["samples"] = rows["samples"].view(np.uint8)
    return told | {"form": {"flat": reply.pop("_flat", False), "bits": bits}}


JOB: Upgrades = (_reshape_rollouts, lambda job: job | {"work": _keep_minibatches(job["work"])})
ASK: Upgrades = (_add_plan, _flag_earlier_rows)
ENTRY: Upgrades = (_as_entry,)
TOLD: Upgrades = (_with_form,)
