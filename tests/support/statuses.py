"""Statuses with any verdict, so that what shows them is tested apart from what judges them."""

from msgspec.structs import replace

from stream_app.engine.learn.status import status_of
from stream_app.model.status import DataWarning, Recent, Verdict
from stream_app.service.statuses import StatusCache

FIRST_RESULTS_MS = 1_767_225_600_000
WARNING = DataWarning("capped", "Most units were capped.", None, holds_back=True)


def verdict(kind, arm=None):
    headline, details, next_step = f"It is {kind}", ["One detail.", WARNING.text], f"Act on {kind}."
    return Verdict(kind, arm, " ".join([f"{headline}.", *details, next_step]), headline, details, next_step)


def eventful(row, kind="ship"):
    """The second arm has the verdict, the last is disabled, and recent effects are the opposite ones."""
    status = status_of(row)
    status.arms[-1] = replace(status.arms[-1], disabled=True, disabled_because="it <b>broke</b>")
    for effect in status.effects:
        effect.recent = Recent(-effect.estimate, -effect.upper, None)
    judged = verdict(kind, row.config.arms[1])
    return replace(status, verdict=judged, warnings=[WARNING], first_results_ms=FIRST_RESULTS_MS)


class Overruled(StatusCache):
    """Gives the statuses in `by_name` in place of the real ones."""

    def __init__(self, by_name):
        super().__init__()
        self.by_name = by_name

    def brief(self, row):
        return self.by_name.get(row.config.name) or super().brief(row)
