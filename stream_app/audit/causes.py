"""Which of an experiment's settings gave a decision, where its reason leaves that open."""

from stream_app.audit.story import Cause
from stream_app.engine.assign.inspection import InspectedShard
from stream_app.engine.log.records import EXCLUDED
from stream_app.engine.log.rows import is_tombstone
from stream_app.model.events import Decision
from stream_app.model.segments import Segment, label_of


def cause_of(decision: Decision, shard: InspectedShard, slot: int, key: int, flags: int) -> Cause | None:
    """The shard is as the decision's block left it. `flags` are its exposure's."""
    config, id_ = shard.configs[slot], decision.id
    match decision.reason:
        case "excluded" if flags & EXCLUDED:
            return Cause(id_, "attribute", names=list(config.exclude))
        case "excluded":
            point, share = shard.place_in_traffic(slot, key)
            if point not in share:
                return Cause(id_, "traffic", point, (share.start, share.stop))
            point, share = shard.place_in_layer(slot, key)
            assert config.layer
            return Cause(id_, "layer", point, (share.start, share.stop), [config.layer.name])
        case "disabled" if (arm := shard.overridden_arm(slot, key)) is not None:
            return Cause(id_, "disabled_override", names=[arm])
        case "sticky" | "shipped" if shard.is_shipping(slot):
            return Cause(id_, "open_while_shipping" if decision.reason == "sticky" else "shipping")
        case "stopped" if is_tombstone(config) or not shard.is_stopped(slot):
            return Cause(id_, "deleted")
    return None


def segment_cause_of(
    decision: Decision, shard: InspectedShard, slot: int, given: Segment, drawn_in: Segment | None
) -> Cause | None:
    """`given` is its exposure's segment, and `drawn_in` its unit's, if that is known."""
    if decision.reason == "shipped" and shard.ships_by_segment(slot) and not shard.configs[slot].is_external:
        return Cause(decision.id, "shipped_to_segment", names=[label_of(given)])
    if decision.reason == "sticky" and drawn_in and drawn_in != given:
        return Cause(decision.id, "other_segment", names=[label_of(given)])
    return None
