"""armstream: adaptive experiments on a stream. Names load on first use, so the command starts quickly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stream_app.analysis import analyze
    from stream_app.errors import ArmstreamError
    from stream_app.model.events import Decision, Outcome
    from stream_app.model.status import Status
    from stream_app.notebook import Experiment
    from stream_app.simulation import plan, simulate

__all__ = ["ArmstreamError", "Decision", "Experiment", "Outcome", "Status", "analyze", "plan", "simulate"]

_MODULE_OF = {
    "ArmstreamError": "errors",
    "Decision": "model.events",
    "Experiment": "notebook",
    "Outcome": "model.events",
    "Status": "model.status",
    "analyze": "analysis",
    "plan": "simulation",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
