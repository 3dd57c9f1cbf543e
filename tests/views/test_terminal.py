import html
import io

import pytest
from rich.console import Console

from stream_app.engine.learn.status import status_of
from stream_app.model.config import Metric
from stream_app.model.status import Effect
from stream_app.views.effects import effect_rows, effects_table
from stream_app.views.html.pages import report_page
from stream_app.views.terminal import plain, status_view
from tools.support.past import Past


def shown(row, encoding="utf-8", width=160):
    """Fails if the encoding lacks a character."""
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=out, width=width).print(status_view(row.config, status_of(row)))
    return out.buffer.getvalue().decode(encoding)


def ran(rates, **more):
    arms = "abcdefg"[: len(rates)]
    return Past().add("e", arms).run("e", [rates], 20_000, rounds=12, **more).table.experiments["e"]


@pytest.mark.parametrize(("arms", "pairs"), [(6, 15), (7, 6)])
def test_the_terminal_and_the_page_show_the_same_pairs_and_figures(arms, pairs):
    row = ran([0.2] + [0.1] * (arms - 1))
    status = status_of(row)
    [(_, rows)] = effects_table(row.config.arms, row.config.metrics, status.effects)
    text, page = " ".join(shown(row).split()), html.unescape(report_page(row, status, 0))
    assert len(rows) == text.count("(% points)") == page.count('class="pair"') == pairs
    for each in rows:
        assert " ".join(plain(each.estimate, each.interval, each.lift)) in text
        assert f'<b>{each.estimate}</b> <span class="note">{each.interval}</span>' in page


@pytest.mark.parametrize("width", [60, 160])
@pytest.mark.parametrize("rates", [[0.2, 0.1], [0, 0.1]])
def test_a_status_needs_only_ascii(rates, width):
    assert "is the best arm for purchase" in shown(ran(rates), "ascii", width)


def test_a_sample_ratio_mismatch_is_told_as_on_the_page():
    assert "Do not trust these results. The arms did not get" in shown(ran([0.1, 0.2], shares=[0.2, 0.8]))


def test_an_estimate_whose_limits_were_withheld_keeps_its_own_precision():
    [row] = effect_rows(Metric("m", "sum"), [Effect("m", "b", "a", 0.12345, None, None, None, None, None)])
    assert plain(row.estimate, row.interval, row.lift) == ["+0.123", "- to -", "-"]
