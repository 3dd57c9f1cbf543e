"""Effects with valid intervals from another system's log."""

from stream_app.analysis.result import Analysis, ArmResult, Weighting
from stream_app.analysis.study import analyze
from stream_app.stats.offline.ratio_checks import RatioCheck

__all__ = ["Analysis", "ArmResult", "RatioCheck", "Weighting", "analyze"]
