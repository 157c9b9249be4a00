"""The Python SDK of Gradmill: gradients of expected reward, with error bars.

    from gradmill import Client

    Client().estimate([0, 1, 0.5], table=[1, 2, 3]).gradient

`gradmill.torch` carries such a gradient into a network. Only it and `Client.local()` need torch.
"""

import gc

# What the imports create lives on, and searching it for garbage would take a tenth of their time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from gradmill.callback import RewardServer, serve_reward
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
    from gradmill.studies.study import AsyncStudy, Study
    from gradmill_protocol.wire.replies import (
        AskSummary,
        CompareReply,
        EstimateReply,
        EstimatorInfo,
        PpoReply,
        RolloutsReply,
        RunSummary,
    )
    from gradmill_protocol.wire.study_replies import BestRow, StudyReply
finally:
    if _was_collecting:
        gc.enable()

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
