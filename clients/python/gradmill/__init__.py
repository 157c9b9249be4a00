"""The Python SDK of Gradmill: gradients of expected reward, with error bars.

    from gradmill import Client

    Client().estimate([0, 1, 0.5], table=[1, 2, 3]).gradient

`gradmill.torch` carries such a gradient into a network. Only it and `Client.local()` need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradmill.client import AsyncClient, Client
from gradmill.errors import (
    CallbackFailed,
    Conflict,
    ConnectionFailed,
    DeadlineExceeded,
    Forbidden,
    GradmillError,
    InvalidRequest,
    JobCancelled,
    NotFound,
    QueueFull,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
)
from gradmill.state import Ask, Job, RunState, TellProgress
from gradmill_protocol.wire.replies import (
    AskSummary,
    CompareReply,
    EstimateReply,
    EstimatorInfo,
    PpoReply,
    RolloutsReply,
    RunSummary,
)

# Most programs use neither callbacks nor studies, so those are imported on first use.
if TYPE_CHECKING:
    from gradmill.callback import RewardServer, serve_reward
    from gradmill.studies.study import AsyncStudy, Study
    from gradmill_protocol.wire.study_replies import BestRow, StudyReply
else:
    _MODULES = {
        **dict.fromkeys(("RewardServer", "serve_reward"), "gradmill.callback"),
        **dict.fromkeys(("AsyncStudy", "Study"), "gradmill.studies.study"),
        **dict.fromkeys(("BestRow", "StudyReply"), "gradmill_protocol.wire.study_replies"),
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gradmill' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


__all__ = [
    "Ask",
    "AskSummary",
    "AsyncClient",
    "AsyncStudy",
    "BestRow",
    "CallbackFailed",
    "Client",
    "CompareReply",
    "Conflict",
    "ConnectionFailed",
    "DeadlineExceeded",
    "EstimateReply",
    "EstimatorInfo",
    "Forbidden",
    "GradmillError",
    "InvalidRequest",
    "Job",
    "JobCancelled",
    "NotFound",
    "PpoReply",
    "QueueFull",
    "RewardServer",
    "RolloutsReply",
    "RunState",
    "RunSummary",
    "Study",
    "StudyReply",
    "TellProgress",
    "Unauthorized",
    "Unavailable",
    "UnexpectedReply",
    "serve_reward",
]
