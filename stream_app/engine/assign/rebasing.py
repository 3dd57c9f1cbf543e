"""Moves a shard's state to the start of a new log, whose first record is a barrier."""

from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import PLACE_BITS


def rebase(state: ShardState, id_offset: int) -> None:
    """All that names a position is here. Positions of the old logs become 0 or less."""
    header = state.header
    state.outcomes.rows["place"] -= header.position << PLACE_BITS
    header.position, header.id_offset = 1, id_offset
    header.epoch_positions, header.erased_through = [0] * len(header.epoch_positions), 0
    header.partitions = {}  # the next watermark declares the new inputs
