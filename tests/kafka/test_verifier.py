"""The chaos run's recount, on one unit with one purchase."""

import json
from types import SimpleNamespace

import pytest

from tools.kafka.verifier import Recount, Rules

EXPOSED_MS, CALM_MS = 1_000_000, 60_000
RULES = Rules(["shop"], window_ms=4_000, grace_ms=1_000, cap_cents=100)
DECISION = {"id": "0-0-0", "ts": EXPOSED_MS, "arm": "a", "reason": "new", "propensity": 1, "epoch": 0}


def recount(decided_ms, arrived_ms, ts_ms, purchases):
    """Times are after the exposure's."""
    books, unit = Recount(RULES, lambda *_: None), {"experiment": "shop", "unit": "u"}
    for role, after_ms, value in (
        ("exposures", 0, unit),
        ("decisions", decided_ms, unit | DECISION),
        ("outcomes", arrived_ms, {"unit": "u", "metric": "purchase", "value": 1, "ts": EXPOSED_MS + ts_ms}),
    ):
        books.take(SimpleNamespace(topic=role, timestamp=EXPOSED_MS + after_ms, value=json.dumps(value)))
    totals = {"purchase": purchases, "revenue": 0}
    arm = {"arm": "a", "units": 1, "closed": 1, "totals": totals, "so_far": totals}
    return books.check([{"experiment": "shop", "arms": [arm]}], [EXPOSED_MS + CALM_MS])


@pytest.mark.parametrize(
    ("decided_ms", "arrived_ms", "ts_ms", "counts"),
    [
        pytest.param(10, 4_999, 3_999, True, id="on time"),
        pytest.param(20_000, 20_500, 20_500, True, id="after a delayed decision"),
        pytest.param(20_000, -500, 4_000, False, id="before its exposure, and dated past the window"),
        pytest.param(10, -1_001, 100, False, id="too early"),
        pytest.param(10, 500, 3_600_000, False, id="dated past any window"),
        pytest.param(10, CALM_MS + 6_000, 100, False, id="after any window"),
    ],
)
def test_only_the_right_total_passes(decided_ms, arrived_ms, ts_ms, counts):
    assert recount(decided_ms, arrived_ms, ts_ms, purchases=int(counts))["in_doubt"] == 0
    with pytest.raises(AssertionError, match="should have"):
        recount(decided_ms, arrived_ms, ts_ms, purchases=int(not counts))


@pytest.mark.parametrize("purchases", [0, 1])
def test_an_outcome_that_a_crash_could_have_saved_is_reported_as_in_doubt(purchases):
    assert recount(10, 6_000, 100, purchases)["in_doubt"] == 1
