"""Which units an experiment draws. docs/formats.md specifies the hashes, which can never change."""

import numpy as np

from stream_app.engine import uuids
from stream_app.engine.assign.decisions import STOPPED
from stream_app.engine.assign.state import ShardState
from stream_app.engine.compiled import allow_in_compiled, compiled
from stream_app.engine.hashing import TICKETS
from stream_app.engine.keys import locate
from stream_app.engine.log.records import Rows
from stream_app.model.points import scrambled

OVERRIDE = np.dtype([("key", "<u8"), ("arm", "<i8")])
NO_OVERRIDE = -1

allow_in_compiled(scrambled)


def overrides_of(state: ShardState) -> tuple[Rows, Rows]:
    """In order, each overridden unit's key mixed with its experiment's salt; and its arm."""
    found = {}
    for row, config in zip(state.experiments.rows, state.header.configs, strict=True):
        for unit, arm in {} if row["ended"] else config.overrides.items():
            for key in locate(uuids.spellings(unit.encode()), 1)[1]:
                found[int(key ^ row["salt"])] = config.arms.index(arm)
    rows = np.array(sorted(found.items()), OVERRIDE)
    return rows["key"].copy(), rows["arm"].copy()


@compiled
def override_of(key: np.uint64, experiment: Rows, keys: Rows, arms: Rows) -> int:
    if experiment["overrides"] and experiment["reason"] < STOPPED:
        wanted = np.uint64(key ^ experiment["salt"])
        at = np.searchsorted(keys, wanted)
        if at < len(keys) and keys[at] == wanted:
            return int(arms[at])
    return NO_OVERRIDE


@compiled
def point_of(key: np.uint64, salt: Rows) -> int:
    """From 0 to under TICKETS."""
    return int(np.int64(scrambled(np.uint64(key ^ salt)) % np.uint64(TICKETS)))


@compiled
def takes_part(key: np.uint64, experiment: Rows) -> bool:
    if experiment["traffic"] < TICKETS and point_of(key, experiment["traffic_salt"]) >= experiment["traffic"]:
        return False
    low, high = experiment["layer"][0], experiment["layer"][1]
    return bool(high - low == TICKETS or low <= point_of(key, experiment["layer_salt"]) < high)
