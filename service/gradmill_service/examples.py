"""The request examples of the OpenAPI document, by model and title. The tests send each of them."""

from typing import Any

_THREE_ARMS = {"logits": [0, 1, 0.5], "reward": {"table": [1, 2, 3]}}
_CHAIN = {
    "logits": [0.5, -1, 0],
    "distribution": "bernoulli",
    "reward": {
        "factors": [
            {"variables": [0, 1], "table": [[0, 1], [1, 0]]},
            {"variables": [1, 2], "table": [[0, 2], [2, 0]]},
        ]
    },
}

EXAMPLES: dict[str, dict[str, Any]] = {
    "EstimateRequest": {
        "A table, answered exactly": _THREE_ARMS,
        "The same by sampling": {**_THREE_ARMS, "estimator": "rloo", "samples": 1024, "seed": 7},
        "A batch with a forbidden action": {
            "logits": [[0, 1, 0.5], [2, 0, 0]],
            "batched": True,
            "action_mask": [[True, True, True], [True, False, True]],
            "reward": {"table": [[1, 2, 3], [0, 9, 1]]},
        },
        "A game of two players": {
            "logits": [[0, 0], [0, 0]],
            "reward": {"table": [[3, 0], [5, 1]], "joint": True},
        },
        "Variables of different sizes": {
            "logits": [0, 1, 0, 0, 0],
            "sizes": [2, 3],
            "reward": {"table": [[1, 0, 2], [0, 3, 0]]},
        },
        "Bits with pairwise factors": {**_CHAIN, "estimator": "disarm"},
        "The first step of a run that learns a baseline": {
            **_THREE_ARMS,
            "estimator": {"name": "reinforce", "baseline": 2},
            "state": "new",
        },
    },
    "AskRequest": {
        "Four rows": {"logits": [0, 1, 0.5], "estimator": "rloo", "samples": 4},
        "The top two of four": {
            "logits": [1, 0, 0.5, -1],
            "distribution": {"name": "ranking", "k": 2},
            "samples": 8,
        },
        "Any two of four": {
            "logits": [1, 0, 0.5, -1],
            "distribution": {"name": "subset", "k": 2},
            "samples": 8,
        },
        "A choice of three, and a real number": {
            "logits": [0, 1, 0.5, 2, -1],
            "distribution": {
                "name": "mixed",
                "parts": [{"name": "categorical", "sizes": [3]}, {"name": "normal", "count": 1}],
            },
            "samples": 8,
        },
    },
    "TellRequest": {
        "The rewards of four rows": {"id": "the id of your ask", "rewards": [1, 3, 2, 2]},
    },
    "RolloutsRequest": {
        "Advantages within groups": {
            "rewards": [1, 0, 0, 0.5, 1, 0.25],
            "groups": ["a", "a", "a", "b", "b", "b"],
            "baseline": "grpo",
        },
        "A gradient for episodes of unequal length": {
            "rewards": [[1, 1], [0, 0]],
            "lengths": [2, 1],
            "logits": [[[0, 0], [0.5, 0]], [[0, 0], [0, 0]]],
            "actions": [[0, 1], [1, 0]],
        },
        "GAE for three steps of two environments, in flat tensors": {
            "time_major": True,
            "rewards": {"shape": [3, 2], "data": [1, 0, 1, 0, 1, 5]},
            "terminated": {"shape": [3, 2], "data": [False, False, True, False, False, False]},
            "gamma": 0.99,
            "baseline": {
                "name": "gae",
                "values": {"shape": [3, 2], "data": [2, 3, 1, 4, 2, 5]},
                "last_values": {"shape": [2], "data": [1, 0.5]},
            },
        },
    },
    "PpoRequest": {
        "Two steps, with an entropy bonus": {
            "logits": [[0, 0], [0.5, 0]],
            "actions": [0, 1],
            "advantages": [1, -0.5],
            "old_log_probs": [-0.7, -0.9],
            "entropy": 0.01,
        },
    },
    "CompareRequest": {
        "Three estimators at 64 evaluations": {
            **_CHAIN,
            "estimators": ["reinforce", "rloo", "disarm"],
            "samples": 64,
        },
    },
    "StudyRequest": {
        "Two bits and ten levels": {
            "sizes": [2, 2, 10],
            "ordered": [False, False, True],
            "deterministic": True,
        },
    },
    "SuggestRequest": {"Rows for four workers": {"count": 4, "remaining": 96}},
    "StudyRowsRequest": {
        "A reward and a failure": {"samples": [[0, 1, 7], [1, 1, 2]], "rewards": [0.8, None]}
    },
    "ReleaseRequest": {"One row": {"samples": [[1, 0, 4]]}},
}
