"""The oracle's rules for one unit and metric, as the documents give them."""

from fractions import Fraction

MINUTE_MS = 60_000


class Window:
    def __init__(self, enrolment, metric):
        self.enrolment, self.metric = enrolment, metric
        self.length = metric.window_ms or enrolment.config.window_ms
        self.closes = enrolment.arrival + self.length + enrolment.config.grace_ms

    def fates(self, outcomes):
        """In the order given."""
        fates, ids = {}, set()
        for sent in sorted(outcomes, key=lambda sent: (sent.arrival, sent.ts, sent.value)):
            fates[id(sent)] = fate = self._fate(sent, ids)
            if sent.id is not None and fate != "waited too long":
                ids.add(sent.id)
        return [fates[id(sent)] for sent in outcomes]

    def reward(self, outcomes):
        """And whether it was capped."""
        fated = zip(outcomes, self.fates(outcomes), strict=True)
        values = [sent.value for sent, fate in fated if fate == "counted"]
        total = sum(values) if self.metric.kind == "sum" else int(any(value > 0 for value in values))
        low, high = map(Fraction, self.metric.range)
        return min(max(total, low), high), not low <= total <= high

    def counter(self, sent, fate, config_now):
        """The one of a sighting's counters that it is in, if any."""
        ts = self.enrolment.ts
        if fate == "late":
            if self.enrolment.config.rules == 1:
                return None
            ts -= ts % 1_000
            may_be_inside = ts - config_now.skew_ms <= sent.ts < ts + 999 + self.length
            if may_be_inside and sent.arrival > sent.ts + config_now.grace_ms:
                return "late"
        if fate in ("late", "after the window"):
            return "just_after" if 0 <= sent.ts - ts - self.length < max(self.length, MINUTE_MS) else None
        is_mistimed = fate == "early" and sent.arrival >= self.enrolment.arrival
        return fate if fate == "counted" or is_mistimed else None

    def _fate(self, sent, earlier_ids):
        exposure, rules = self.enrolment, self.enrolment.config
        lead = exposure.arrival - sent.arrival
        if lead > rules.grace_ms and (sent.exact or lead > rules.skew_ms):
            return "waited too long"
        if sent.arrival >= self.closes:
            return "late"
        if sent.id in earlier_ids:
            return "repeated id"
        if sent.ts >= exposure.ts + self.length:
            return "after the window"
        excused = sent.ts > exposure.ts - rules.skew_ms and not (sent.exact and lead > 0)
        return "counted" if sent.ts >= exposure.ts or excused else "early"
