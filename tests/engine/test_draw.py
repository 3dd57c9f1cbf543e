"""The draw can never change. These vectors come from Go's github.com/zeebo/xxh3, another implementation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from stream_app.engine import hashing
from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.targeting import point_of
from stream_app.engine.keys import locate
from stream_app.engine.log.records import DIRECT_INPUT, Epoch, Epochs, Watermark
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.origins import Origins
from tools.support.rig import T0, design

# Experiment, unit, salt, ticket, shard of 8, key.
VECTORS = [
    ("checkout", "u42", 0xC9597D5DE43833CC, 98113476, 3, 0x005ADC13735B6FEB),
    ("checkout", "0", 0xC9597D5DE43833CC, 155059579, 0, 0x1982E3A7BB241055),
    ("checkout", "42", 0xC9597D5DE43833CC, 133366711, 1, 0x1217CB28C0EF2191),
    ("pricing", "u42", 0xE55E3967B509B19F, 50422169, 3, 0x005ADC13735B6FEB),
    ("größe", "用户😀", 0xA6D7BBEA01D4872C, 979092995, 5, 0xCAE3FDCC0A9384C6),
    (
        "checkout",
        "123e4567-e89b-12d3-a456-426614174000",
        0xC9597D5DE43833CC,
        763560964,
        6,
        0x062FEA8536C33EDE,
    ),
    ("checkout", "x" * 512, 0xC9597D5DE43833CC, 303634111, 2, 0x12A81A98C393EA66),
]


def routed(experiment, units):
    values = [f'{{"experiment":"{experiment}","unit":"{unit}"}}'.encode() for unit in units]
    columns = exposure_columns(decode_exposures(values, None), Origins.direct(len(values), T0), 8)
    return split_into_blocks([columns], [DIRECT_INPUT])


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: str(vector[3]))
def test_vectors(vector):
    [each] = routed(vector[0], [vector[1]])
    [row] = each.block.rows
    assert (row["salt"], row["ticket"], each.shard, row["key"]) == vector[2:]


@pytest.mark.parametrize(
    ("tickets", "answer"),
    [
        ([98113477, 1, 901886522], b'"arm":"a","propensity":0.098113477,'),
        ([98113476, 1, 901886523], b'"arm":"b","propensity":0.000000001,'),
        ([98113475, 1, 901886524], b'"arm":"c","propensity":0.901886524,'),
    ],
)
def test_an_arm_holds_its_first_ticket_and_not_the_one_after_its_last(tickets, answer):
    shard, config = Shard(ShardHeader(3)), design("checkout", arms=["a", "b", "c"])
    shard.apply(0, Epochs(0, 1, [Epoch("checkout", 0, "running", tickets, 0, config)]))
    assert answer in shard.apply(1, routed("checkout", ["u42"])[0].block).decisions.lines.tobytes()


def test_the_logged_epoch_is_the_fact_when_a_zombie_rounds_differently():
    shard, logged = Shard(ShardHeader(3)), [98113477, 901886523]
    for position, tickets in enumerate([logged, [98113476, 901886524]]):
        shard.apply(position, Epochs(0, 1, [Epoch("checkout", 0, "running", tickets, 0, design("checkout"))]))
    assert (
        b'"arm":"control"' in shard.apply(2, routed("checkout", ["u42"])[0].block).decisions.lines.tobytes()
    )
    [tallies] = shard.apply(3, Watermark(T0, [])).tallies
    assert [tally.tickets for tally in tallies.tallies] == [logged]


def test_draws_are_independent_of_the_shard_and_of_other_experiments():
    counts = np.zeros((8, 4, 4), int)
    for first, second in zip(routed("test-1", range(50_000)), routed("test-2", range(50_000)), strict=True):
        quarters = [each.block.rows["ticket"] // 250_000_000 for each in (first, second)]
        np.add.at(counts[first.shard], tuple(quarters), 1)
    assert chi2_contingency(counts).pvalue > 0.01


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=100).filter(any))
def test_tickets_are_whole_positive_and_close_to_the_propensities(weights):
    propensities = np.array(weights) / sum(weights)
    tickets = hashing.to_tickets(propensities)
    assert (sum(tickets), min(tickets) >= 1) == (10**9, True)
    assert np.abs(np.array(tickets) / 1e9 - propensities).max() <= len(weights) * 1e-9


@pytest.mark.parametrize(
    ("text", "points"),
    [
        ("traffic/checkout", [276945016, 911731480]),
        ("layer/checkout-page", [585220448, 758528748]),
        ("run/1/checkout", [97628076, 179171699]),
    ],
)
def test_the_points_in_the_documents(text, points):
    """These come from tools/support/points.py."""
    _, keys = locate([b"u42", "Zoë".encode()], 1)
    assert [point_of(key, np.uint64(hashing.name_hash(text))) for key in keys] == points
