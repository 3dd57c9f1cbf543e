"""Experiments of the first rules move to the current ones by a logged command."""

import pytest
from msgspec.structs import replace

from stream_app.engine.learn.learning import Learn
from stream_app.runtime.embedded.pipeline import Pipeline
from tools.support import visitors
from tools.support.rig import design
from tools.support.visitors import DAY, HOUR, Shop


def first_rules(**settings):
    return replace(design(**settings), rules=1, cycle_ms=0, skew_ms=0, tolerance=0)


@pytest.fixture
def old_release(monkeypatch):
    """Until it is undone, experiments are made under the first rules and learn leaves them so."""
    monkeypatch.setattr(visitors, "design", first_rules)
    monkeypatch.setattr(Learn, "own_commands", lambda *_: [])
    return monkeypatch


def upgrade(shop, old_release):
    old_release.undo()
    shop.pipeline = Pipeline(shop.store)
    status = shop.wait(1)
    assert [each.by for each in shop.pipeline.table.receipts()].count("upgrade") == 1
    return status


def test_open_windows_show_and_count_once_after_the_upgrade(old_release):
    shop = Shop(window="7d")
    before = shop.run(3, 400, purchase=[1, 1])[-1]
    assert [arm.so_far["purchase"] for arm in before.arms] == [0, 0]
    assert upgrade(shop, old_release).epoch == before.epoch + 1
    status = shop.run(3, 400, purchase=[1, 1])[-1]
    assert [arm.so_far["purchase"] for arm in status.arms] == [arm.units for arm in status.arms]
    status = shop.wait(8 * DAY)
    assert [(arm.totals["purchase"], arm.so_far["purchase"]) for arm in status.arms] == [
        (arm.units, arm.units) for arm in status.arms
    ]


def test_without_a_cycle_a_winner_stands(old_release):
    shop = Shop()
    before = shop.run(4, 500, purchase=[0.1, 0.3])[-1]
    after = upgrade(shop, old_release)
    assert (after.winner, after.winner_epoch, after.verdict.kind) == ("green", before.winner_epoch, "ship")
    assert [replace(effect, recent=None) for effect in after.effects] == [
        replace(effect, recent=None) for effect in before.effects
    ]


def test_a_winner_that_was_beaten_is_withdrawn(old_release):
    shop = Shop(policy="uniform")
    shop.run(1, 1_000, purchase=[0.1, 0.3])
    shop.run(3, 1_000, purchase=[0.4, 0.1])
    after = upgrade(shop, old_release)
    assert (after.winner, after.winner_beaten, after.verdict.kind) == (None, True, "changed")


def test_with_a_cycle_a_winner_waits_for_a_whole_one_of_new_units(old_release):
    shop = Shop(window="1h")
    assert shop.run(2, 1_000, 2 * HOUR, purchase=[0.1, 0.3])[-1].winner == "green"
    assert upgrade(shop, old_release).winner is None
    winners = [status.winner for status in shop.run(15, 300, 12 * HOUR, purchase=[0.1, 0.3])]
    assert winners == [None] * 13 + ["green"] * 2


def test_an_older_command_line_does_not_bring_the_first_rules_back():
    shop = Shop()
    shop.apply(first_rules(metrics=[{"name": "purchase"}], grace="5s"))
    assert shop.pipeline.table.experiments["shop"].config == design(
        metrics=[{"name": "purchase"}], grace="5s"
    )
