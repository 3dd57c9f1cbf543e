import pytest

from stream_app.engine.learn.status import status_of
from stream_app.model import wording
from stream_app.views.verdict import regret_sentence, verdict_of
from tools.support.past import Past

ARMS = ["control", "green"]
CHURN = [{"name": "churn", "better": "lower"}]


def said(past, say=verdict_of):
    row = past.table.experiments["e"]
    return say(row.config, status_of(row))


def ran(rates, metrics=({"name": "purchase"},), arms=ARMS, units=20_000, **more):
    return Past().add("e", arms, metrics, exploration_decay=0).run("e", rates, units, rounds=12, **more)


@pytest.mark.parametrize(
    ("past", "tone", "headline"),
    [
        (lambda: Past().add("e", ARMS), "open", "Waiting for the first unit"),
        (lambda: ran([[0, 0]], closing=False), "open", "Waiting for the first windows to close"),
        (lambda: ran([[0.1, 0.1]]), "open", "No winner yet"),
        (lambda: ran([[0.1, 0.2]]), "good", "green is the best arm for purchase"),
        (lambda: ran([[0.2, 0.1]]), "good", "control is the best arm for purchase"),
        (lambda: ran([[0.2, 0.1]], CHURN), "good", "green is the best arm for churn"),
        (lambda: ran([[0.1, 0.2]]).change("e", "shipped", "green"), "good", "green was shipped"),
        (lambda: ran([[0.1, 0.2]]).change("e", "shipped", "control"), "open", "control was shipped"),
        (lambda: Past().add("e", ARMS).change("e", "stopped"), "open", "The experiment was stopped"),
        (lambda: ran([[0.1, 0.2]], shares=[0.2, 0.8]), "bad", "Do not trust these results"),
        (
            lambda: ran([[0.1, 0.2]], units=5_000).run("e", [[0.6, 0.1]], 200_000),
            "bad",
            "green won, but has since been beaten",
        ),
    ],
)
def test_the_headline_says_where_the_experiment_stands(past, tone, headline):
    verdict = said(past())
    assert (verdict.tone, verdict.headline) == (tone, headline)


def test_a_conversion_effect_is_told_in_percentage_points_with_its_natural_sign():
    past = ran([[0.2, 0.1]], CHURN)
    (effect,) = status_of(past.table.experiments["e"]).effects
    (sentence,) = said(past).details
    assert f"about {wording.MINUS}{-100 * effect.estimate:.2f} percentage points" in sentence
    assert sentence.endswith("lower is better.")
    assert "more churn conversions than" in said(past, regret_sentence)


def test_two_close_leaders_are_both_named_as_better_than_the_control():
    verdict = said(ran([[0.3, 0.1, 0.1]], CHURN, ["control", "a", "b"]))
    assert verdict.details[:2] == [
        "Significantly better than control on churn: a and b.",
        "Eliminated: control.",
    ]
    assert "control" not in verdict.details[2]


def test_a_winner_whose_interval_holds_zero_is_explained():
    row = ran([[0.1, 0.2]]).table.experiments["e"]
    status = status_of(row)
    assert len(verdict_of(row.config, status).details) == 1
    status.effects[0].lower = -0.001
    explanation = verdict_of(row.config, status).details[1]
    assert explanation.startswith("green has passed the test for being best, although")
    assert "holds zero" in explanation


def test_a_harmful_winner_is_named_however_many_arms_do_harm():
    rates = [[0.1] * 7 + [0.5], [0.05] + [0.6] * 7]
    verdict = said(ran(rates, [{"name": "purchase"}, *CHURN], "abcdefgh"))
    assert verdict.warnings == ["Significantly worse than a on churn: h, b, c and 4 others."]


def test_a_metric_that_never_had_an_outcome_is_pointed_out():
    (warning,) = said(ran([[0.1, 0.1], [0, 0]], [{"name": "purchase"}, {"name": "typo"}])).warnings
    assert warning.startswith("No outcome has counted for typo.")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (0.012345, "0.0123"),
        (-12.34, f"{wording.MINUS}12.3"),
        (1234567.8, "1,234,568"),
        (3e-12, "3.00e-12"),
    ],
)
def test_numbers_keep_three_significant_digits(value, text):
    assert wording.number(value) == text
