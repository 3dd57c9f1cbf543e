"""A decision that bypasses the log is the one that the log would give."""

import json

import pytest

from stream_app.engine.log.records import Change
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.unlogged import unlogged_decisions
from tools.support.rig import T0, Rig, design


@pytest.mark.parametrize("odd", [rb'"name":"Jo \ud83d"', b'"city":"K\xf6ln"', b'"n":1e999', b'"\xff":1'])
def test_an_unreadable_attribute_does_not_hide_the_segment(odd):
    rig = Rig(design(segments={"platform": ["ios"]}))
    rig.pipeline.execute(Change(T0, "shop", "shipped", "control", {"platform=ios": "green"}))
    events = [b'{"experiment":"shop","unit":"u","attributes":{%b,"platform":"ios"}}' % odd]
    unlogged = unlogged_decisions(decode_exposures(events, rig.pipeline.table.experiments), "0", T0)
    assert [json.loads(each)["arm"] for each in rig.pipeline.assign(events, T0) + unlogged] == ["green"] * 2
