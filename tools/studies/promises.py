"""Do intervals and winners keep their promise while open windows steer, and when the race starts again?"""

from stream_app.simulation import Revenue
from stream_app.simulation.calendar import Calendar
from tools.studies.baselines import study
from tools.studies.page import table
from tools.studies.scenarios import SCENARIOS, TWO, Scenario, weekly

RUNS = 1000
_COLUMNS = {
    "Missed": "miscoverage",
    "Wrong": "wrong_winner_rate",
    "Wrongly good enough": "wrong_good_enough_rate",
    "Withdrawn": "withdrawn_rate",
    "Outdated": "outdated_winner_rate",
}

CASES = {
    "A/A": Scenario([0.05] * 2, Calendar(50_000, 42, "7d")),
    "A/A, delays of 1 h and 72 h": Scenario(
        [0.05] * 2, Calendar(50_000, 42, "7d", mean_delays=["1h", "72h"])
    ),
    "The same with no cycle": Scenario([0.05] * 2, Calendar(50_000, 42, "7d", "none", ["1h", "72h"])),
    "A/A, 4 arms, delays of 1 h to 24 h, drift 0.5": Scenario(
        [0.1] * 4, Calendar(20_000, 28, "2d", mean_delays=["1h", "4h", "12h", "24h"]), more={"drift": 0.5}
    ),
    "A/A, revenue, delays of 2 h and 24 h, no cycle": Scenario(
        [1.5] * 2, Calendar(50_000, 28, "2d", "none", ["2h", "24h"]), more={"rewards": Revenue()}
    ),
    ".05 .051; the better arm's delays are 48 h against 12 h": Scenario(
        [0.05, 0.051], Calendar(50_000, 42, "7d", mean_delays=["12h", "48h"])
    ),
    ".05 .0511, just past the tolerance; delays of 12 h and 48 h; no cycle": Scenario(
        [0.05, 0.0511], Calendar(50_000, 42, "7d", "none", ["12h", "48h"])
    ),
    "Weekdays +15%, weekend -30%: +2.1% over a week": Scenario(*weekly(0.05, 0.15, -0.3, 100_000, 56, "1d")),
    "Weekdays +20%, weekend -50%: none over a week": Scenario(*weekly(0.05, 0.2, -0.5, 50_000, 56, "1d")),
    "Novelty: +20% for 8 days, then -20%": SCENARIOS["Novelty: +20% for 8 days, then -20%"],
    "+20%, then equal from day 10": Scenario(TWO, Calendar(100_000, 84, changes={10: [0.05, 0.05]})),
    "The same with no cycle, and delays of 2 h and 12 h": Scenario(
        TWO, Calendar(100_000, 84, "1d", "none", ["2h", "12h"], {10: [0.05, 0.05]})
    ),
    "+30% and -30% by turns of 14 days, then equal from day 42": Scenario(
        [0.05, 0.065],
        Calendar(
            100_000, 112, "1d", "none", changes={14: [0.05, 0.035], 28: [0.05, 0.065], 42: [0.05, 0.05]}
        ),
    ),
}


def section():
    rows = []
    for seed, (name, case) in enumerate(CASES.items()):
        result = study(case.world(), RUNS, seed)
        rows.append([f"{name} ({case.size})", *(f"{getattr(result, x):.1%}" for x in _COLUMNS.values())])
    return table(["Case (window; units a day; days)", *_COLUMNS], rows)
