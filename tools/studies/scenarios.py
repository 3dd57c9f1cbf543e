"""In calendar time: the default beside Thompson sampling, GrowthBook's method and an even split."""

from dataclasses import dataclass, field

import numpy as np

from stream_app.simulation import Revenue
from stream_app.simulation.calendar import Calendar
from tools.studies.baselines import GrowthBook, study
from tools.studies.page import day_text, table

RUNS = 400
UNTUNED_RUNS = 200
TWO, FIVE = [0.05, 0.06], [0.030, 0.032, 0.034, 0.036, 0.042]
# The most that each figure of a `Study` may be, in words.
_TARGET_TEXTS = {
    "regret": "regret {:,}",
    "days_to_withdrawal": "withdrawn by day {}",
    "wrong_winner_rate": "wrong in {:.0%}",
    "withdrawn_rate": "withdrawn in {:.0%}",
    "days_to_alarm": "alarm by day {}",
}


@dataclass(frozen=True)
class Scenario:
    means: list[float]
    calendar: Calendar
    targets: dict[str, float] = field(default_factory=dict)
    more: dict = field(default_factory=dict)  # for `Calendar.world`

    def world(self, **settings):
        return self.calendar.world(np.array(self.means), **self.more, **settings)

    def misses(self, result):
        """The names of the targets that a study falls short of."""
        figures = {name: getattr(result, name) for name in self.targets}
        return [name for name, figure in figures.items() if figure is None or figure > self.targets[name]]

    @property
    def size(self):
        calendar = self.calendar
        return f"{calendar.window}; {calendar.units_per_day / 1000:g}k; {calendar.days:g}"


def weekly(base, weekdays, weekend, *size, start_day="saturday", **settings):
    """The means and the calendar of an arm with these lifts over a steady control."""
    calendar = Calendar(*size, weekend=[base, base * (1 + weekend)], start_day=start_day, **settings)
    return [base, base * (1 + weekdays)], calendar


SCENARIOS = {
    "Five arms, .030 to .042": Scenario(FIVE, Calendar(50_000, 21, "7d"), {"regret": 1580}),
    ".05 .06": Scenario(TWO, Calendar(50_000, 21, "7d"), {"regret": 800}),
    "The same; the better arm's delays are 48 h against 12 h": Scenario(
        TWO, Calendar(50_000, 21, "7d", mean_delays=["12h", "48h"]), {"regret": 2500}
    ),
    "Novelty: +20% for 8 days, then -20%": Scenario(
        TWO, Calendar(20_000, 40, "7d", changes={8: [0.05, 0.04]}), {"regret": 2800, "days_to_withdrawal": 26}
    ),
    "+20%, then -50% from day 60": Scenario(
        TWO, Calendar(20_000, 90, changes={60: [0.05, 0.025]}), {"regret": 1800, "days_to_withdrawal": 64}
    ),
    "Weekdays +6%, weekend -8%, from a Saturday": Scenario(
        *weekly(0.05, 0.06, -0.08, 100_000, 28), {"wrong_winner_rate": 0.05}
    ),
    "Weekdays +4%, weekend -10%: none over a week": Scenario(
        *weekly(0.05, 0.04, -0.10, 100_000, 28), {"wrong_winner_rate": 0.05}
    ),
    "Steady .05 .06": Scenario(TWO, Calendar(20_000, 90), {"regret": 560, "withdrawn_rate": 0.01}),
    "Steady five arms": Scenario(FIVE, Calendar(50_000, 28), {"regret": 1250}),
    "+20%, while a watched metric goes from 1.0% to 1.2%": Scenario(
        TWO, Calendar(20_000, 42), {"days_to_alarm": 14}, {"watched": np.array([0.01, 0.012])}
    ),
}

# Written down before they were first run. No constant may be chosen on them.
UNTUNED = {
    ".010 .0125": Scenario([0.01, 0.0125], Calendar(80_000, 28, "1d")),
    ".30 .31 .33": Scenario([0.3, 0.31, 0.33], Calendar(5_000, 35, "1d", start_day="thursday")),
    "Thin traffic, .10 .14": Scenario([0.1, 0.14], Calendar(200, 56, "1d")),
    "Heavy traffic, .040 .042": Scenario([0.04, 0.042], Calendar(2_000_000, 14)),
    "Eight arms, .080 to .108": Scenario(
        [0.08 + 0.004 * arm for arm in range(8)], Calendar(30_000, 28, "1d")
    ),
    ".020 .022 .025": Scenario([0.02, 0.022, 0.025], Calendar(40_000, 42, "14d")),
    ".08 .09; the better arm's delays are 4 d against 6 h": Scenario(
        [0.08, 0.09], Calendar(25_000, 42, "14d", mean_delays=["6h", "4d"])
    ),
    "Weekdays +15%, weekend -25%, from a Saturday": Scenario(*weekly(0.08, 0.15, -0.25, 40_000, 42)),
    "Weekdays -12%, weekend +45%, from a Monday": Scenario(
        *weekly(0.03, -0.12, 0.45, 60_000, 42, "1d", start_day="monday")
    ),
    "Weekdays +20%, weekend -50%, from a Friday: none over a week": Scenario(
        *weekly(0.1, 0.2, -0.5, 30_000, 42, start_day="friday")
    ),
    "+25%, decaying to -10% with a half-life of 10 days": Scenario(
        [0.06, 0.075],
        Calendar(
            30_000, 70, "1d", changes={day: [0.06, 0.054 + 0.021 * 0.5 ** (day / 10)] for day in range(1, 70)}
        ),
    ),
    "A late bloomer: -15%, then +15% from day 20": Scenario(
        [0.12, 0.102], Calendar(10_000, 63, "1d", changes={20: [0.12, 0.138]})
    ),
    "Revenue 1.5, 1.6, 1.8": Scenario(
        [1.5, 1.6, 1.8], Calendar(60_000, 35, "3d"), more={"rewards": Revenue()}
    ),
    "Lower is better: .20 .18 .21": Scenario(
        [0.2, 0.18, 0.21], Calendar(8_000, 28, "1d"), more={"higher_is_better": False}
    ),
    "No cycle: .15 .165, then .15 .14 from day 10": Scenario(
        [0.15, 0.165], Calendar(30_000, 20, cycle="none", changes={10: [0.15, 0.14]})
    ),
}


def compared(scenario, runs):
    world = scenario.world()
    # A period of GrowthBook's method needs units of every arm, so it gets none of the short first steps.
    periods = Scenario(scenario.means, scenario.calendar, more=scenario.more | {"watched": None}).world(
        epochs=round(8 * scenario.calendar.days)
    )
    return {
        "default": study(world, runs),
        "thompson": study(world, runs, policy="thompson"),
        "GrowthBook": study(periods, runs, kind=GrowthBook),
        "even split": study(world, runs, policy="uniform"),
    }


def _rows(name, scenario, results):
    least = min(result.regret for result in results.values())
    for design, result in results.items():
        regret = f"{result.regret:,.0f}"
        withdrawal = f" ({day_text(result.days_to_withdrawal)})" if result.days_to_withdrawal else ""
        yield [
            f"{name} ({scenario.size})" if design == "default" else "",
            design,
            f"**{regret}**" if result.regret == least else regret,
            f"{result.winner_rate:.0%}"
            + (f" ({result.days_to_winner:.1f})" if result.days_to_winner else ""),
            f"{result.wrong_winner_rate:.1%}",
            "" if design == "GrowthBook" else f"{result.withdrawn_rate:.1%}{withdrawal}",
            f"{result.outdated_winner_rate:.0%}",
            "" if design == "GrowthBook" else f"{result.good_enough_rate:.0%}",
        ]


def _table(scenarios, results):
    headings = ["Scenario (window; units a day; days)", "Design", "Regret", "Named (day)", "Wrong"]
    rows = [row for name, scenario in scenarios.items() for row in _rows(name, scenario, results[name])]
    return table([*headings, "Withdrawn (day)", "Outdated", "Good enough"], rows, labels=2)


def _against_targets(name, scenario, results):
    targets = "; ".join(_TARGET_TEXTS[figure].format(most) for figure, most in scenario.targets.items())
    row = [name, targets, "no" if scenario.misses(results["default"]) else "yes"]
    if "days_to_alarm" in scenario.targets:
        others = ", ".join(
            f"{each} {day_text(results[each].days_to_alarm)}" for each in ("thompson", "even split")
        )
        row[-1] += f": day {day_text(results['default'].days_to_alarm)} ({others})"
    return row


def section():
    results = {name: compared(scenario, RUNS) for name, scenario in SCENARIOS.items()}
    met = [_against_targets(name, scenario, results[name]) for name, scenario in SCENARIOS.items()]
    return f"{_table(SCENARIOS, results)}\n\n{table(['Scenario', 'Target: at most', 'Met'], met, labels=3)}"


def untuned_section():
    return _table(UNTUNED, {name: compared(scenario, UNTUNED_RUNS) for name, scenario in UNTUNED.items()})
