"""How long after its exposure an outcome comes."""

from dataclasses import dataclass

import numpy as np

from stream_app.model.config import UNIT_MS
from stream_app.stats.arrays import Floats

# Most purchases follow at once, and the rest trickle in for a week, or until a longer window ends.
_USUAL_AGES_MS = (0, UNIT_MS["h"], UNIT_MS["d"])
_USUAL_SHARES = (0, 0.44, 0.62, 1)
_USUAL_LAST_MS = 7 * UNIT_MS["d"]


@dataclass(frozen=True)
class Delays:
    """Of the outcomes that come within the window, which are those that an arm's mean counts."""

    window_ms: int
    means_ms: tuple[int, ...] = ()  # of exponential delays: one for all arms or one each. Or the usual curve

    def share_by(self, age_ms: Floats) -> Floats:
        """[..., K], or [..., 1] if all arms are alike."""
        shares: Floats = self._uncut(np.clip(age_ms, 0, self.window_ms)) / self._uncut(
            np.array(self.window_ms)
        )
        return shares

    def _uncut(self, age_ms: Floats) -> Floats:
        if self.means_ms:
            return np.asarray(-np.expm1(-age_ms[..., None] / np.array(self.means_ms)))
        ages_ms = (*_USUAL_AGES_MS, max(_USUAL_LAST_MS, self.window_ms))
        return np.interp(age_ms[..., None], ages_ms, _USUAL_SHARES)
