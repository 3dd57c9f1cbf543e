"""Effects with valid intervals from another system's log."""

from stream_app.analysis.result import Analysis, ArmResult, RatioCheck, Weighting
from stream_app.analysis.study import analyze

__all__ = ["Analysis", "ArmResult", "RatioCheck", "Weighting", "analyze"]
