"""The method behind each name in the catalog."""

from gradmill_engine import auto
from gradmill_engine.estimators import (
    ar,
    arm,
    arms,
    ars,
    arsm,
    disarm,
    double_cv,
    exact,
    go,
    gumbel_rao,
    gumbel_softmax,
    lax,
    muprop,
    pathwise,
    ram,
    rebar,
    reinforce,
    reinmax,
    relax,
    rloo,
    rodeo,
    st_gumbel,
    straight_through,
    sum_and_sample,
    ugc,
    unordered_set,
    vimco,
)
from gradmill_engine.method import Chooser, Method
from gradmill_protocol.work import Estimate

ESTIMATORS: dict[str, Method | Chooser] = {
    "auto": auto.choose,
    "exact": exact.METHOD,
    "reinforce": reinforce.METHOD,
    "rloo": rloo.METHOD,
    "arm": arm.METHOD,
    "disarm": disarm.METHOD,
    "arms": arms.METHOD,
    "ugc": ugc.METHOD,
    "ar": ar.METHOD,
    "ars": ars.METHOD,
    "arsm": arsm.METHOD,
    "ram": ram.METHOD,
    "go": go.choose,
    "sum_and_sample": sum_and_sample.choose,
    "unordered_set": unordered_set.choose,
    "vimco": vimco.METHOD,
    "lax": lax.METHOD,
    "relax": relax.METHOD,
    "rebar": rebar.METHOD,
    "muprop": muprop.METHOD,
    "double_cv": double_cv.METHOD,
    "rodeo": rodeo.METHOD,
    "gumbel_softmax": gumbel_softmax.choose,
    "st_gumbel": st_gumbel.METHOD,
    "gumbel_rao": gumbel_rao.METHOD,
    "straight_through": straight_through.METHOD,
    "reinmax": reinmax.METHOD,
    "pathwise": pathwise.METHOD,
}


def choose_method(estimate: Estimate) -> Method:
    registered = ESTIMATORS[estimate.estimator]
    return registered if isinstance(registered, Method) else registered(estimate)
