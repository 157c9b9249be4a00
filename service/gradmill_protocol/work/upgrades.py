"""The steps that bring a stored record from each version to the next.

A record's type lists its steps in `upgrades`: see `stored`. Steps work on plain data and import
nothing that may be tuned, so that they give the same result in every later release.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from gradmill_protocol.work.stored import Document, Upgrades

_FIXED_ROWS = {"arm": 2, "disarm": 2, "ugc": 3, "rebar": 3}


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
    return ask | {"plan": _plan_of_version_1(ask["estimate"], ask["questions"])}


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


class _Size(NamedTuple):
    problems: int
    samples: int
    variables: int
    categories: int
    parameters: int


def _plan_of_version_1(estimate: Document, questions: list[Document]) -> Document:
    """Of an ask that release 0.1.0 stored without one. The kind of draws and the size of chunks are
    read from its rows. The rest repeats that release's rules and constants: never tune them."""
    name, samples, memo = estimate["estimator"], estimate["samples"], questions[0]["memo"]
    problems = len(estimate["policy"]["logits"])
    has_own_memo = any(key.startswith("memo.") for key in memo)
    block_problems, listed = memo["weights"].shape
    shared = int(name == "muprop")
    if name in ("auto", "sum_and_sample", "unordered_set") and has_own_memo:
        replicates = block_replicates = estimate["options"].get("replicates", 1)
        rows, divisible = samples // replicates, False
    else:
        rows, divisible = _rows_in_a_replicate(estimate, memo), True
        of_first_problem = questions[: max(1, len(questions) // problems)]
        replicates = sum(q["memo"]["weights"].shape[1] - shared for q in of_first_problem) // rows
        block_replicates = (listed - shared) // rows
    variables = memo["samples" if "samples" in memo else "points"].shape[2]
    return {
        "recipe": _recipe(estimate, memo, variables) if name == "auto" else None,
        "budget": {
            "replicates": replicates,
            "rows": rows,
            # This only served to size the blocks, which are known.
            "elements": rows * variables,
            "shared_rows": shared,
            "divisible": divisible,
        },
        "block": {"problems": block_problems, "replicates": block_replicates},
    }


def _rows_in_a_replicate(estimate: Document, memo: Document) -> int:
    name, policy = estimate["estimator"], estimate["policy"]
    if name == "ram":
        return int(1 + memo["memo.entries"].shape[2])
    if name == "go" and "points" not in memo:
        return int(1 + memo["samples"].shape[2])
    if name in ("ars", "arsm"):
        allowed = 2
        if policy["layout"]["distribution"] == "categorical":
            logits = policy["logits"].astype(np.float64)
            with np.errstate(over="ignore"):
                gaps = (logits - logits.max(-1, keepdims=True)) / policy["temperature"]
            allowed = int((gaps > -700).sum(-1).max())
        return allowed if name == "ars" else 1 + math.comb(allowed, 2)
    return int(estimate["options"].get("k", _FIXED_ROWS.get(name, 1)))


def _recipe(estimate: Document, memo: Document, variables: int) -> Document:
    if "memo.own" not in memo:
        return {"method": "exact" if "live" in memo else "rloo"}
    logits = estimate["policy"]["logits"]
    categories = logits.shape[2] if logits.ndim == 3 else 2
    size = _Size(len(logits), estimate["samples"], variables, categories, logits[0].size)
    recipe = {"method": "surrogate", "draws": "race" if "live" in memo else "tilted"}
    labelled = estimate["problem_ids"] is not None or not estimate["batched"]
    if estimate["state"] is not None and labelled and (past_rows := _past_rows(size)):
        return recipe | {"surrogate": "kernel", "past_rows": past_rows}
    if variables == 1 and estimate["reward"]["deterministic"]:
        return recipe | {"surrogate": "constant"}
    if variables > 2 and size.samples <= 1024 and _kernel_fits(size, 0):
        return recipe | {"surrogate": "kernel"}
    return recipe | {"surrogate": "features" if _features_fit(size) else "constant"}


def _past_rows(size: _Size) -> int:
    if size.samples > 1024:
        return 0
    row_bytes = 8 + math.ceil(size.variables * (size.categories - 1).bit_length() / 8)
    rows = min(384, (2**20 // size.problems - 72) // row_bytes)
    while rows >= 8 and not _kernel_fits(size, rows):
        rows = rows * 3 // 4
    return rows if rows >= 8 else 0


def _kernel_fits(size: _Size, past_rows: int) -> bool:
    cells = (size.samples + past_rows) ** 2
    seconds = cells * (4e-8 + 3e-10 * size.variables) + 8e-11 * past_rows**3
    seconds += (5 if past_rows else 3) * _decomposition(size.samples) + 5e-8 * size.parameters
    return size.problems * seconds <= 4 and cells * size.variables <= 2**26


def _features_fit(size: _Size) -> bool:
    rows, features = size.samples, min(size.variables * (size.categories - 1), 2048)
    smaller = min(rows, features)
    seconds = rows * features * (3e-8 + 1e-10 * smaller) + _decomposition(smaller)
    seconds += 5e-7 * rows + 5e-8 * size.parameters
    return size.problems * seconds <= 4 * min(max(rows / 1024, 1), 4) and rows * features <= 2**23


def _decomposition(size: int) -> float:
    return 1e-5 + 8e-8 * size**2 + 2.4e-10 * size**3


JOB: Upgrades = (_reshape_rollouts, lambda job: job | {"work": _keep_minibatches(job["work"])})
ASK: Upgrades = (_add_plan, _flag_earlier_rows)
ENTRY: Upgrades = (_as_entry,)
TOLD: Upgrades = (_with_form,)
