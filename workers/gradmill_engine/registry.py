"""The method behind each name in the catalog."""

from gradmill_engine import auto
from gradmill_engine.estimators import disarm, exact, ram, reinforce, rloo
from gradmill_engine.method import Chooser, Method
from gradmill_protocol.work import Estimate

ESTIMATORS: dict[str, Method | Chooser] = {
    "auto": auto.choose,
    "exact": exact.METHOD,
    "reinforce": reinforce.METHOD,
    "rloo": rloo.METHOD,
    "disarm": disarm.METHOD,
    "ram": ram.METHOD,
}


def choose_method(estimate: Estimate) -> Method:
    registered = ESTIMATORS[estimate.estimator]
    return registered if isinstance(registered, Method) else registered(estimate)
