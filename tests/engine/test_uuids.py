"""One UUID is one unit, however it is spelt."""

import random
import uuid

import pyarrow.parquet as pq
import pytest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.engine.log.records import Upgrade
from stream_app.model.config import RULES
from tools.support.lone_shard import under_first_rules
from tools.support.rig import T0, Rig, design, total

IDS = [str(uuid.UUID(int=random.Random(seed).getrandbits(128))) for seed in range(200)]
CAPITALS = [each.upper() for each in IDS]


def purchases(units):
    return [{"unit": unit, "metric": "purchase"} for unit in units]


@pytest.mark.parametrize("spelling", [str.upper, str.title, "{{{}}}".format, "urn:uuid:{}".format])
def test_a_second_spelling_is_the_same_unit_and_is_answered_as_it_was_sent(spelling):
    rig, others = Rig(shards=4), list(map(spelling, IDS))
    first, again = rig.expose_all(IDS[:100] + others[100:]), rig.expose_all(others[:100] + IDS[100:])
    assert [each["unit"] for each in first + again] == IDS[:100] + others[100:] + others[:100] + IDS[100:]
    assert [(each["arm"], each["reason"]) for each in again] == [(each["arm"], "sticky") for each in first]
    rig.record_all(purchases(others[::2] + IDS[1::2]))
    status = rig.advance()
    assert (status.units, total(status, "purchase"), rig.unmatched) == (200, 200, 0)


def test_hexadecimal_digits_with_no_dashes_are_folded_too():
    rig, plain = Rig(), uuid.UUID(IDS[0]).hex
    assert [each["reason"] for each in rig.expose_all([plain, plain.upper()])] == ["new", "sticky"]


@pytest.mark.parametrize("unit", ["Ab", "G" + IDS[0][1:], IDS[0] + "A", "kXz" * 12])
def test_letter_case_tells_any_other_ids_apart(unit):
    assert [each["reason"] for each in Rig().expose_all([unit, unit.lower()])] == ["new", "new"]


def test_the_audit_finds_a_unit_by_either_spelling(tmp_path):
    rig = Rig()
    rig.expose_all(CAPITALS)
    rig.record_all(purchases(CAPITALS[:1]))
    rig.advance()
    logs = FolderLogs(rig.store)
    assert export(logs, tmp_path / "archive").ok
    for table, units in {"decisions": CAPITALS, "units": IDS, "outcomes": IDS[:1]}.items():
        assert sorted(pq.read_table(tmp_path / f"archive/{table}.parquet")["unit"].to_pylist()) == sorted(
            units
        )
    for unit in (IDS[0], CAPITALS[0]):
        assert explain(logs, "shop", unit).rewards[0].value == 1


def test_an_experiment_of_the_first_rules_keeps_its_units_arms_and_gets_outcomes_in_either_case(tmp_path):
    rig = Rig(under_first_rules(design()), shards=4)
    drawn = rig.expose_all(CAPITALS[:100] + IDS[100:])
    rig.pipeline.execute(Upgrade(T0, RULES))
    rig.apply(design(), design("later"))
    again = rig.expose_all(CAPITALS[:100] + IDS[100:])
    assert [(each["arm"], each["reason"]) for each in again] == [(each["arm"], "sticky") for each in drawn]
    rig.expose_all(CAPITALS + IDS, experiment="later")
    rig.record_all([{"unit": unit, "metric": "revenue", "value": 2} for unit in IDS[::2] + CAPITALS[1::2]])
    rig.advance()
    for name in ("shop", "later"):
        assert (rig.status(name).units, total(rig.status(name), "revenue")) == (200, 400)
    logs = FolderLogs(rig.store)
    assert export(logs, tmp_path / "archive").ok
    assert pq.read_table(tmp_path / "archive/outcomes.parquet")["fate"].to_pylist().count("counted") == 400
    assert explain(logs, "shop", CAPITALS[0]).rewards[1].value == 2
