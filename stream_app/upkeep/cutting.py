"""Moves a deployment's savepoint on, and removes what is behind it. Any step may be repeated."""

from collections.abc import Mapping

from stream_app.audit.opening import logs_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.rows import SAVEPOINT_KEY
from stream_app.engine.log.savepoints import PART_PREFIX, prefix_of
from stream_app.runtime.deployment import Deployment
from stream_app.upkeep.saving import make_savepoint


def cut(deployment: Deployment, position: int) -> None:
    """`position` is that of a `Save`."""
    prefix = prefix_of(position)

    def keep(shard: int, parts: Mapping[bytes, bytes]) -> None:
        deployment.put_snapshot_parts(shard, {prefix + key: data for key, data in parts.items()})

    savepoint = deployment.table().savepoint
    if savepoint is None or savepoint.position < position:
        with logs_of(deployment, cuts=True) as logs:
            made = make_savepoint(logs, position, keep)
        # A worker that ran learn before this one may have been at it too.
        savepoint = deployment.table().savepoint
        if savepoint is None or savepoint.position < position:
            deployment.put_policy_row(SAVEPOINT_KEY, pack(savepoint := made))
    for shard in range(len(savepoint.barriers)):
        keys = deployment.snapshot_keys(shard)
        older = [key for key in keys if PART_PREFIX < key < prefix_of(savepoint.position)]
        deployment.put_snapshot_parts(shard, dict.fromkeys(older))
    deployment.remove_before(savepoint)
