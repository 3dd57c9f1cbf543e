"""Studies of a design before it meets users, run with the production policies and estimators."""

from stream_app.simulation.planning import Plan, Power, plan
from stream_app.simulation.rewards import Bernoulli, Gaussian, Revenue
from stream_app.simulation.study import Curves, SegmentStudy, Study, simulate

__all__ = [
    "Bernoulli",
    "Curves",
    "Gaussian",
    "Plan",
    "Power",
    "Revenue",
    "SegmentStudy",
    "Study",
    "plan",
    "simulate",
]
