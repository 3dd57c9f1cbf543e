"""The oracle's rules for one unit and metric, as the documents give them."""

from fractions import Fraction
from math import ceil

MINUTE_MS = 60_000
LONGEST_EXTERNAL_WAIT_MS = 120 * MINUTE_MS
ESTIMATE_SLACK_MS = 2_000


def whole_seconds(ms):
    return ceil(ms / 1_000) * 1_000 if ms >= 1_000 else 0


class Window:
    """As it stands after `position` of its shard's log."""

    def __init__(self, enrolment, metric, position=float("inf"), lengths=None):
        """One with no metric has `lengths` instead: each of them, by the position from which it held."""
        self.enrolment, self.metric = enrolment, metric
        self.lengths = lengths = lengths or {0: metric.window_ms or enrolment.config.window_ms}
        self.ts, self.arrival = enrolment.ts, enrolment.arrival
        self.decided_from, self.delay, self.retried, self.undated = float("inf"), 0, 0, 0
        rules = {"delay": self._decide_late, "outage": self._suffer_outage, "exposure": self._start_earlier}
        rules["outages"] = self._suffer_afresh
        for at, kind, *times in enrolment.changes:
            if at <= position:
                self.length = lengths[max(since for since in lengths if since <= at)]
                rules[kind](*times)
        self.length = lengths[max(lengths)]

    @property
    def on_time_until(self):
        return self.arrival + self.length + self.enrolment.config.grace_ms

    @property
    def closes(self):
        return self.on_time_until + max(self.delay, self.retried)

    def fates(self, outcomes):
        """In the order given."""
        fates, ids = {}, set()
        for sent in sorted(outcomes, key=lambda sent: (sent.arrival, sent.ts, sent.value)):
            fates[id(sent)] = fate = self.fate(sent, ids)
            if sent.id is not None and fate != "waited too long":
                ids.add(sent.id)
        return [fates[id(sent)] for sent in outcomes]

    def reward(self, outcomes):
        """And whether it was capped."""
        fated = zip(outcomes, self.fates(outcomes), strict=True)
        total = sum(self.worth(sent) for sent, fate in fated if fate == "counted")
        return self.capped(total), self.metric.kind == "sum" and self.capped(total) != total

    def worth(self, sent):
        return sent.value if self.metric.kind == "sum" else int(sent.value > 0)

    def capped(self, total):
        low, high = map(Fraction, self.metric.range)
        return min(max(total, low), high)

    def counter(self, sent, fate, config_now):
        """The one of a sighting's counters that it is in, if any."""
        ts = self.ts + self._allowances(sent)[0]
        if fate == "late":
            if self.enrolment.config.rules == 1:
                return None
            ts = self.ts // 1_000 * 1_000 + self._delay_for(sent)
            may_be_inside = ts - config_now.skew_ms <= sent.ts < ts + 999 + self.length
            if may_be_inside and sent.arrival > sent.ts + config_now.grace_ms:
                return "late"
        if fate in ("late", "after the window"):
            return "just_after" if 0 <= sent.ts - ts - self.length < max(self.length, MINUTE_MS) else None
        is_mistimed = fate == "early" and sent.arrival >= self.arrival
        return fate if fate == "counted" or is_mistimed else None

    def excuse(self, sent, fate):
        """The name of the rule that decided an outcome which is past the window's first limits, if any."""
        is_late = sent.arrival >= self.on_time_until
        is_after = sent.ts >= self.ts + self.length
        if not (is_late or is_after):
            return None
        if fate == "counted":
            delay = self._delay_for(sent)
            if sent.ts >= self.ts + self.length + delay:
                return "undated and saved by an outage"
            return "saved by a delay" if sent.arrival < self.on_time_until + delay else "on time by an outage"
        if fate in ("late", "after the window") and sent.arrival < self.closes:
            if self.delay and not self._delay_for(sent):
                return "came before a late decision"
            if self.retried and not sent.timed_by_worker:
                return "a producer's, so no outage helps"
        return None

    def fate(self, sent, earlier_ids=()):
        rules = self.enrolment.config
        lead = self.arrival - sent.arrival
        longer, later = self._allowances(sent)
        longest = max(metric.window_ms or rules.window_ms for metric in rules.metrics)
        patience = max(rules.grace_ms, min(longest, LONGEST_EXTERNAL_WAIT_MS) * rules.is_external)
        if lead > patience and (sent.exact or lead > rules.skew_ms):
            return "waited too long"
        if sent.arrival >= self.on_time_until + later:
            return "late"
        if sent.id in earlier_ids:
            return "repeated id"
        if sent.ts >= self.ts + self.length + longer:
            return "after the window"
        excused = sent.ts > self.ts - rules.skew_ms and not (sent.exact and lead > 0)
        return "counted" if sent.ts >= self.ts or excused else "early"

    def _start_earlier(self, ts, arrival):
        self.ts, self.arrival = min(self.ts, ts), min(self.arrival, arrival)

    def _decide_late(self, since, until):
        if delay := whole_seconds(until - self.arrival):
            self.delay, self.decided_from = max(self.delay, delay), min(self.decided_from, since)

    def _suffer_outage(self, since, until):
        lost = whole_seconds(until - max(since, self.arrival + self.delay))
        if lost and since < self.closes:
            if since < self.ts + self.length + max(self.delay, self.undated):
                self.undated = max(self.delay, self.undated) + lost
            self.retried = max(self.delay, self.retried) + lost

    def _suffer_afresh(self, *outages):
        self.retried = self.undated = 0
        for since, until in outages:
            self._suffer_outage(since, until)

    def _delay_for(self, sent):
        slack = 0 if sent.exact else max(ESTIMATE_SLACK_MS, self.enrolment.config.skew_ms)
        return self.delay if sent.arrival >= self.decided_from - slack else 0

    def _allowances(self, sent):
        """For its `ts`, and for its arrival."""
        delay = self._delay_for(sent)
        if not sent.timed_by_worker:
            return delay, delay
        return max(delay, 0 if sent.dated else self.undated), max(delay, self.retried)
