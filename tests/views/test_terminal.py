import html
import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from stream_app.engine.learn.status import status_of
from stream_app.views.effects import effects_table
from stream_app.views.html.pages import report_page
from stream_app.views.terminal import plain, status_view
from tests.support.statuses import FIRST_RESULTS_MS, WARNING, eventful
from tools.support.past import Past
from tools.support.segmented import played, row_of


def shown(row, status, encoding="utf-8", width=160):
    """Fails if the encoding lacks a character."""
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=out, width=width).print(status_view(row.config, status))
    return " ".join(out.buffer.getvalue().decode(encoding).split())


def ran(rates):
    arms = "abcdefg"[: len(rates)]
    return Past().add("e", arms).run("e", [rates], 20_000, rounds=12).table.experiments["e"]


@pytest.mark.parametrize(("arms", "pairs"), [(6, 15), (7, 6)])
def test_the_terminal_and_the_page_show_the_same_verdict_pairs_and_figures(arms, pairs):
    row = ran([0.2] + [0.1] * (arms - 1))
    status = eventful(row)
    [(_, rows)] = effects_table(row.config, status)
    text, page = shown(row, status), html.unescape(report_page(row, status, 0))
    assert len(rows) == text.count("(% pts)") == page.count('class="pair"') == pairs
    for each in rows:
        all_time, recent = each.all_time, each.recent
        assert (
            " ".join(plain(all_time.estimate, all_time.interval, each.lift, recent.estimate, recent.interval))
            in text
        )
        assert f'<b>{all_time.estimate}</b> <span class="note">{all_time.interval}</span>' in page
        assert f"recent {recent.estimate}</span> <span>{recent.interval}" in page
    verdict = status.verdict
    for words in (
        verdict.headline,
        *verdict.details,
        verdict.next_step,
        WARNING.text,
        "disabled: it <b>broke",
    ):
        assert text.count(words) == page.count(words) == 1


@pytest.mark.parametrize("width", [60, 160])
@pytest.mark.parametrize("rates", [[0.2, 0.1], [0, 0.1]])
def test_a_status_needs_only_ascii(rates, width):
    row = ran(rates)
    status = status_of(row)
    assert plain(status.verdict.headline)[0] in shown(row, status, "ascii", width)


@pytest.mark.parametrize("width", [80, 160])
def test_segments_a_ratio_and_the_design_show_in_ascii(width):
    rates, covariates = {"ios": [0.25, 0.7], "android": [0.6, 0.2]}, {"revenue": "[b]before"}
    rig = played(rates, 6_000, shares=[0.7, 0.3], personalise=True, covariates=covariates)
    status = rig.status()
    text = shown(row_of(rig), status, "ascii", width)
    assert "3 segments by platform (ios, android and other), personalised" in text
    assert "covariate [b]before" in text
    assert "order_value: watched, revenue per purchase" in text
    assert "got its segment's leading arm" in text
    assert "For platform=ios, green has harmed order_value." in text
    assert "No units so far: platform=other." in text
    if width == 160:
        android = status.segments[1]
        figures = f"{sum(arm.units for arm in android.arms):,} {100 * android.effects[0].estimate:.1f} "
        assert f"interval platform=android * control (winner) {figures}" in text
        assert "order_value green - control -10.0" in text


@pytest.mark.parametrize("personalise", [False, True])
def test_plain_means_are_flagged_where_arms_get_different_segments(personalise):
    rig = played({"ios": [0.7, 0.5], "android": [0.05, 0.3]}, 6_000, 6, personalise=personalise)
    row, status, remark = row_of(rig), rig.status(), "Each arm has its own mix of segments"
    assert shown(row, status).count(remark) == personalise
    assert report_page(row, status, 0).count(remark) == 2 * personalise


def test_many_segments_are_cut_short():
    rig = played({f"p{n}": [0.2, 0.2] for n in range(255)}, 3_000, 1)
    text = shown(row_of(rig), rig.status())
    assert (text.count("(no winner)"), "And 235 more segments" in text) == (20, True)


def test_before_any_result_it_shows_the_design_and_the_outcomes_so_far():
    metrics = [
        {"name": "buy"},
        {"name": "[b]refund", "kind": "sum", "range": [0, 9], "window": "7d", "guardrail": 0.2},
    ]
    row = Past().add("e", "ab", metrics, cycle="1d", tolerance=0.05).table.experiments["e"]
    status = replace(status_of(row), first_results_ms=FIRST_RESULTS_MS)
    status.arms[1] = replace(status.arms[1], units=4_000, so_far={"buy": 1_000, "[b]refund": 12.5})
    text = shown(row, status)
    assert "cycle 1d, tolerance 5%" in text
    assert "[b]refund: watched, higher is better, window 7d, guardrail 20%" in text
    assert "not yet evidence" in text
    assert "arm buy [b]refund a 0 (-) 0 (-) b 1,000 (25.0%) 12.5 (0.00313)" in text
    assert "First results are due at 2026-01-01 00:00:00 UTC." in text
    assert "95% interval" not in text
