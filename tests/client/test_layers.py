from uuid import UUID

import numpy as np
import pytest

from stream_app.client import ArmstreamError, layer_point
from tools.support.rig import Rig, design

UUIDS = [str(UUID(int=0xABCDEF * 7**30 + n)) for n in range(100)]
UNITS = [*range(500), *(f"ü{n}" for n in range(500)), *UUIDS[:50], *(f"{{{u.upper()}}}" for u in UUIDS[50:])]


def test_a_units_point_says_which_experiment_takes_it():
    ranges = {"low": (0, 0.3), "high": (0.3, 0.9)}
    rig = Rig(*(design(name, layer={"name": "päge", "range": own}) for name, own in ranges.items()))
    points = [layer_point("päge", unit) for unit in UNITS]
    for name, (low, high) in ranges.items():
        taken = [each["reason"] == "new" for each in rig.expose_all(UNITS, experiment=name)]
        assert taken == [low <= point < high for point in points]
    assert 80 < sum(point >= 0.9 for point in points) < 140


def test_every_form_of_an_id_has_one_point():
    assert len({layer_point("page", unit) for unit in (42, "42", 42.0, np.int64(42), b"42")}) == 1
    assert layer_point("page", UUID(UUIDS[0])) == layer_point("page", UUIDS[0].upper())


@pytest.mark.parametrize("unit", [None, "", "undefined", 1.5, True, float("nan")])
def test_what_a_worker_would_refuse_has_no_point(unit):
    with pytest.raises(ArmstreamError, match="give its id"):
        layer_point("page", unit)
