"""Rollouts as release 0.1.0 queued them: one episode in each row, padded up to `lengths`."""

import numpy as np

from gradmill_protocol.work.stored import Document


def rollouts_of_version_1(old: Document) -> Document:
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
