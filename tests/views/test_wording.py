import pytest
from msgspec.structs import replace

from stream_app.engine.learn.status import status_of
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.status import Regret
from stream_app.views.regret import regret_sentence
from stream_app.views.so_far import first_results
from tools.support.past import Past

NEW = status_of(Past().add("e", "ab").table.experiments["e"])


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


@pytest.mark.parametrize("tiny", [-1e-5, 1e-5, -0.0])
def test_what_rounds_to_zero_has_no_sign(tiny):
    assert wording.number(tiny, signed=True, like=1) in ("0.00", "0")
    assert wording.lift(tiny) == "0.0%"
    assert wording.total(tiny, Metric("m")) == "0"


@pytest.mark.parametrize(
    ("metric", "lost", "words"),
    [
        (Metric("buy"), 25.2, "about 25 fewer buy conversions than if every unit had got the leading arm"),
        (Metric("buy"), 25, "That is 75% less than an even split"),
        (Metric("churn", better="lower"), 1.2, "about 1 more churn conversion than"),
        (Metric("spend", "sum"), 0.25, "about 0.250 less in total spend"),
        (Metric("buy"), 0.3, "cost nothing that can be measured"),
        (Metric("spend", "sum"), 0, "cost nothing that can be measured"),
        (Metric("buy"), None, "the effects changed over time"),
    ],
)
def test_the_cost_of_learning_is_told_in_the_metrics_own_terms(metric, lost, words):
    regret = Regret(lost, lost, lost, None if lost is None else 100)
    assert words in regret_sentence(
        ExperimentConfig("e", ("a", "b"), (metric,), 1), replace(NEW, regret=regret)
    )


@pytest.mark.parametrize(
    ("left_ms", "wait"),
    [
        (604_000_000, ", in 7d"),
        (90_000_001, ", in 1d 2h"),
        (3_660_000, ", in 1h 1m"),
        (1, ", in 1s"),
        (0, ""),
    ],
)
def test_first_results_have_a_time_until_they_are_there(left_ms, wait):
    status = replace(NEW, first_results_ms=10**12)
    assert (
        first_results(status, 10**12 - left_ms) == f"First results are due at 2001-09-09 01:46:40 UTC{wait}."
    )
    assert first_results(replace(status, closed=1)) is None
