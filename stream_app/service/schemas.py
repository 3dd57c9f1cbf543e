"""JSON Schemas of the public types, with examples."""

from typing import Any

import msgspec

from stream_app.model.events import Decision, Exposure, Outcome
from stream_app.model.notification import Notification
from stream_app.model.status import Status

DIALECT = "https://json-schema.org/draft/2020-12/schema"
USUAL_FORMS = (
    "These are the usual forms. A worker also reads others that can mean only one thing, such as a number "
    'as text. It refuses a placeholder such as "undefined" for a unit, and a field under another name.'
)

EXAMPLES: dict[type, list[dict[str, Any]]] = {
    Exposure: [
        {"experiment": "checkout", "unit": "u42"},
        {"experiment": "checkout", "unit": 43, "ts": 1767225600000},
    ],
    Outcome: [
        {"unit": "u42", "metric": "purchase"},
        {"unit": "u42", "metric": "revenue", "value": 19.9, "id": "order-7", "ts": "2026-01-01T00:05:00Z"},
    ],
    Decision: [
        {
            "id": "3-1207-0",
            "experiment": "checkout",
            "unit": "u42",
            "arm": "green",
            "propensity": 0.31,
            "epoch": 17,
            "reason": "new",
            "ts": 1767225600000,
        }
    ],
    Notification: [
        {
            "version": 1,
            "id": "5f1c0e9a7b3d4c62a8e0f7d91b2c6a34",
            "type": "verdict_changed",
            "ts": 1767225600000,
            "experiment": "checkout",
            "run": 1,
            "state": "running",
            "verdict": {
                "kind": "racing",
                "arm": None,
                "headline": "No winner yet",
                "text": "No winner yet. Keep it running.",
                "next_step": "Keep it running.",
            },
            "previous": {"kind": "waiting", "arm": None, "run": 1},
            "guardrail": None,
            "dissent": [],
            "text": "checkout: No winner yet. Keep it running.",
        }
    ],
    Status: [
        {
            "experiment": "checkout",
            "state": "running",
            "policy": "exp3eg",
            "confidence": 0.95,
            "epoch": 8,
            "units": 9000,
            "closed": 8000,
            "winner": None,
            "winner_epoch": None,
            "winner_beaten": False,
            "shipped": None,
            "arms": [
                {
                    "arm": "control",
                    "units": 3778,
                    "closed": 3420,
                    "propensity": 0.3,
                    "active": True,
                    "totals": {"purchase": 328.0},
                    "means": {"purchase": 0.0959},
                    "variances": {"purchase": 0.0867},
                    "so_far": {"purchase": 351.0},
                    "disabled": False,
                    "disabled_because": None,
                },
                {
                    "arm": "green",
                    "units": 5222,
                    "closed": 4580,
                    "propensity": 0.7,
                    "active": True,
                    "totals": {"purchase": 538.0},
                    "means": {"purchase": 0.117},
                    "variances": {"purchase": 0.104},
                    "so_far": {"purchase": 589.0},
                    "disabled": False,
                    "disabled_because": None,
                },
            ],
            "effects": [
                {
                    "metric": "purchase",
                    "arm": "green",
                    "versus": "control",
                    "estimate": 0.0214,
                    "lower": -0.00112,
                    "upper": 0.0438,
                    "lift": 0.222,
                    "lift_lower": -0.0152,
                    "lift_upper": 0.595,
                    "recent": {"estimate": 0.0188, "lower": -0.0131, "upper": 0.0507},
                }
            ],
            "regret": {"estimate": 73.1, "lower": 0.0, "upper": 155.0, "even_split": 85.5},
            "sample_ratio": {"p_value": 1.0, "mismatch": False},
            "late_outcomes": 0,
            "outcomes_outside_window": 0,
            "capped_units": {"purchase": 0},
            "units_in_two_arms": 0,
            "first_results_ms": 1767229260000,
            "verdict": {
                "kind": "racing",
                "arm": None,
                "text": "No winner yet. Keep it running.",
                "headline": "No winner yet",
                "details": [],
                "next_step": "Keep it running.",
                "lead": None,
                "harms": [],
            },
            "warnings": [],
        }
    ],
}


def described(types: list[Any], reference: str) -> dict[str, Any]:
    """The schemas of these types and of all that they hold, by name."""
    _, schemas = msgspec.json.schema_components(types, ref_template=reference)
    for kind, examples in EXAMPLES.items():
        if kind.__name__ in schemas:
            schemas[kind.__name__]["examples"] = examples
            if kind in (Exposure, Outcome):
                schemas[kind.__name__]["description"] += f" {USUAL_FORMS}"
    return schemas


def schema_of(kind: type) -> dict[str, Any]:
    parts = described([kind], "#/$defs/{name}")
    return {"$schema": DIALECT, **parts.pop(kind.__name__), **({"$defs": parts} if parts else {})}
