"""Allocation policies, by the names that an experiment's `policy` takes."""

from collections.abc import Mapping

from stream_app.stats.policies.base import Policy, Settings
from stream_app.stats.policies.epsilon_greedy import EpsilonGreedy
from stream_app.stats.policies.exp3eg import Exp3eg
from stream_app.stats.policies.paper import PaperExp3e, PaperExp3eg
from stream_app.stats.policies.thompson import Thompson
from stream_app.stats.policies.ucb import Ucb
from stream_app.stats.policies.ucb_inf import UcbInf
from stream_app.stats.policies.uniform import Uniform

__all__ = ["POLICIES", "Policy", "Settings"]

POLICIES: Mapping[str, type[Policy]] = {
    "exp3eg": Exp3eg,
    "exp3eg-paper": PaperExp3eg,
    "exp3e-paper": PaperExp3e,
    "ucb-inf": UcbInf,
    "ucb": Ucb,
    "epsilon-greedy": EpsilonGreedy,
    "thompson": Thompson,
    "uniform": Uniform,
}
