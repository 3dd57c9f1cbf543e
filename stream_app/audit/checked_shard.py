"""A shard for logs that anyone may have written."""

from stream_app.audit.findings import UNUSABLE, Difference, quoted
from stream_app.engine.assign.shard import Output, Shard, ShardHeader
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import Epoch, Epochs, ShardRecord
from stream_app.model.config import ExperimentConfig, frozen_field_changed


class CheckedShard(Shard):
    """A record that assign cannot take is a difference."""

    def __init__(self, number: int) -> None:
        super().__init__(ShardHeader(number))
        self._designs: dict[str, ExperimentConfig] = {}

    def apply(self, position: int, record: ShardRecord, *, silent: bool = False) -> Output:
        try:
            if isinstance(record, Epochs):
                for epoch in record.epochs:
                    self._check_shape(epoch)
            return super().apply(position, record, silent=silent)
        except UNUSABLE as error:
            what = f"record {position} of shard {self.header.shard}"
            raise Difference(f"assign cannot take {what}: {error}") from None

    def _check_shape(self, epoch: Epoch) -> None:
        """The loop that writes decisions trusts an epoch to fit its experiment."""
        name, config, tickets = epoch.experiment, epoch.config, epoch.tickets
        design = self._designs.setdefault(name, config) if config else self._designs.get(name)
        if design is None or (config and (config.name != name or frozen_field_changed(design, config))):
            raise ValueError(f"epoch {epoch.number} is of no earlier design of {quoted(name)}")
        arms = len(design.arms)
        if len(tickets) != arms or sum(tickets) != TICKETS or min(tickets) < 1:
            raise ValueError(f"tickets {quoted(tickets)} are not a draw among {arms} arms")
        if not 0 <= epoch.shipped_arm < arms:
            raise ValueError(f"{quoted(name)} has no arm {epoch.shipped_arm}")
