"""Checks every decision of the operator's experiment against the commands, with none of the engine's code.

A newcomer is exposed once, and has its outcomes at once. A regular comes again and again, and has none.
"""

from collections import Counter, defaultdict

from tools.kafka.operating import GRACE_MS, LAYER, NAME, OVERRIDDEN, SHORTEST_WINDOW_MS
from tools.support.points import TICKETS, left_out_by, ticket


class OperatedBooks:
    def __init__(self):
        self.decisions = {}  # by id
        self._exposures, self._refused, self._outcomes = {}, set(), {}

    def expose(self, event, arrival):
        self._exposures[event["unit"], event["ts"]] = event | {"arrival": arrival}

    def refuse(self, event):
        self._refused.add((event["unit"], event["ts"]))

    def record(self, event, arrival):
        self._outcomes[event["unit"], event["metric"]] = arrival

    def decide(self, decision):
        assert self.decisions.setdefault(decision["id"], decision) == decision, (
            f"a repeat differs: {decision}"
        )

    def in_order(self):
        return sorted(self.decisions.values(), key=lambda each: list(map(int, each["id"].split("-"))))

    def units_since(self, periods):
        """How many the last run drew."""
        first = next(each for each in periods if each.setting.run == periods[-1].setting.run)
        return sum(d["reason"] == "new" and d["epoch"] >= first.first_epoch for d in self.decisions.values())

    def check(self, periods, status):
        """Returns the number of decisions by reason, and of the last run's outcomes."""
        answered = Counter((each["unit"], each["ts"]) for each in self.decisions.values())
        assert set(answered.values()) == {1}, "an exposure has two decisions"
        assert answered.keys() | self._refused == self._exposures.keys(), "an exposure has no answer"
        draws, books, reached = {}, defaultdict(Counter), Counter()
        for decision in self.in_order():
            shard, unit = decision["id"].partition("-")[0], decision["unit"]
            # A returning unit's decision has the epoch of its draw, so any setting may have come since.
            fitting = [
                number
                for number, period in enumerate(periods)
                if number >= reached[shard]
                and (
                    decision["reason"] == "sticky"
                    or period.first_epoch <= decision["epoch"] <= period.last_epoch
                )
                and self._follows(decision, period.setting, draws.get((period.setting.run, unit)))
            ]
            assert fitting, f"no command explains {decision}"
            reached[shard], setting = fitting[0], periods[fitting[0]].setting
            if decision["reason"] == "new":
                draws[setting.run, unit] = decision
                scored = self._scores(decision, setting, periods)
                books[setting.run, decision["arm"]].update(["units", *scored])
        last, figures = periods[-1].setting, Counter(each["reason"] for each in self.decisions.values())
        figures["refused"] = len(self._refused)
        assert (status["state"], *(arm["arm"] for arm in status["arms"])) == (last.state, *last.arms), status
        for arm in status["arms"]:
            book = books[last.run, arm["arm"]]
            complaint = f"{arm} should have {dict(book)}"
            assert arm["units"] == arm["closed"] == book["units"], complaint
            for metric in last.metrics:
                assert 0 <= arm["totals"][metric] - book[metric] <= book[metric, "in doubt"], complaint
                figures["outcomes"] += book[metric]
                figures["outcomes_in_doubt"] += book[metric, "in doubt"]
        return figures

    def _scores(self, decision, setting, periods):
        exposure = self._exposures[decision["unit"], decision["ts"]]
        for metric in setting.metrics:
            arrival = self._outcomes.get((decision["unit"], metric))
            if arrival is None or arrival < exposure["arrival"] - GRACE_MS:
                continue
            # Until an experiment has its metric an outcome need not wait. And a late one may be excused.
            first = next(p for p in periods if p.setting.run == setting.run and metric in p.setting.metrics)
            is_sure = first.seen_ms < arrival < exposure["arrival"] + SHORTEST_WINDOW_MS + GRACE_MS
            yield metric if is_sure else (metric, "in doubt")

    def _follows(self, decision, setting, drawn):
        arm, reason = decision["arm"], decision["reason"]
        if decision.get("payload") != (None if arm == "a" else arm):
            return False
        if (
            reason == "sticky"
            and drawn
            and any(decision[key] != drawn[key] for key in ("propensity", "epoch"))
        ):
            return False
        if (
            reason == "new"
            and abs(decision["propensity"] * (len(setting.arms) - len(setting.disabled)) - 1) > 1e-6
        ):
            return False
        return (arm, reason) in self._answers(
            self._exposures[decision["unit"], decision["ts"]], setting, drawn
        )

    def _answers(self, exposure, setting, drawn):
        """One, unless it depends on whether the unit's window has closed."""
        unit, state = exposure["unit"], setting.state
        if state in ("stopped", "deleted"):
            return [("a", "stopped")]
        if state in ("shipped", "shipping"):
            return [
                (setting.shipped, "shipped"),
                *([(drawn["arm"], "sticky")] if drawn and state == "shipping" else []),
            ]
        if unit == OVERRIDDEN or drawn:
            arm, reason = (drawn["arm"], "sticky") if drawn else ("b", "override")
            return [("a", "disabled") if arm in setting.disabled else (arm, reason)]
        if state == "paused":
            return [("a", "paused")]
        if "attributes" in exposure or left_out_by(NAME, unit, setting.traffic, LAYER, setting.layer):
            return [("a", "excluded")]
        enabled = [arm for arm in setting.arms if arm not in setting.disabled]
        return [(enabled[ticket(NAME, unit, setting.run) * len(enabled) // TICKETS], "new")]
