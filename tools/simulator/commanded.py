"""What the documents say that commands do: which are accepted, and what they make of each experiment."""

from dataclasses import dataclass, field
from itertools import combinations

from msgspec.structs import replace

from stream_app.engine.log.records import Apply, Change, Delete, Restart, Switch, Upgrade
from stream_app.model.config import RULES, with_current_rules
from tools.simulator.attributes import shipped_arms

ENDED = ("stopped", "shipped")


@dataclass
class Commanded:
    config: object
    run: int = 0
    state: str = "running"
    arm: str | None = None  # that is shipped, or being shipped
    choices: dict = field(default_factory=dict)  # the same, by the labels of segments that have their own
    disabled: set = field(default_factory=set)
    set_aside_at: dict = field(default_factory=dict)  # by earlier run: the position of its restart

    @property
    def is_live(self):
        return self.state not in ENDED

    def is_over(self, at_ms):
        return 0 < self.config.ends_ms <= at_ms


class Experiments:
    def __init__(self):
        self.by_name = {}
        self.deleted = {}  # by name: the number of the run that its last deletion took

    def allow(self, command):
        if isinstance(command, Apply):
            pairs = [(self.by_name.get(config.name), config) for config in command.experiments]
            fits = all(_may_follow(own.config, config) for own, config in pairs if own)
            return fits and self._have_room([config for own, config in pairs if not own or own.is_live])
        if isinstance(command, Upgrade):
            return True
        if not (own := self.by_name.get(command.experiment)):
            return False
        match command:
            case Change():
                return _may_change(own, command)
            case Switch():
                in_use = shipped_arms(own.config, own.arm, own.choices)
                is_kept = command.disabled and command.arm in (own.config.arms[0], *in_use)
                return (
                    own.is_live
                    and not own.config.is_external
                    and command.arm in own.config.arms
                    and not is_kept
                )
            case Restart():
                return not own.is_over(command.at_ms) and self._have_room([own.config])
            case Delete():
                return not own.is_live

    def obey(self, position, command):
        """Returns the names of what it did."""
        own = self.by_name.get(getattr(command, "experiment", None))
        match command:
            case Apply():
                return [what for config in command.experiments for what in self._apply(config)]
            case Change():
                was, own.state, own.arm = (own.state, own.arm), command.state, command.arm
                own.choices = command.segments
                if command.state == "shipping":
                    own.config = with_current_rules(own.config)
                is_rollback = was[0] in ("shipped", "shipping") and was[1] != command.arm
                return ["rollback"] * is_rollback + [f"{command.state} by itself"] * (
                    command.by == "schedule"
                )
            case Switch() if command.disabled:
                own.config, own.disabled = with_current_rules(own.config), own.disabled | {command.arm}
                return ["disable"]
            case Switch() if command.arm in own.disabled:
                own.disabled.remove(command.arm)
                return ["enable"]
            case Restart():
                earlier = own.set_aside_at | {own.run: position}
                self.by_name[command.experiment] = Commanded(own.config, own.run + 1, set_aside_at=earlier)
                return ["restart"]
            case Delete():
                self.deleted[command.experiment] = self.by_name.pop(command.experiment).run + 1
                return ["delete"]
            case Upgrade():
                for own in (own for own in self.by_name.values() if own.is_live):
                    own.config = with_current_rules(own.config)
                return ["upgrade"]
        return []

    def _apply(self, config):
        name, own = config.name, self.by_name.get(config.name)
        if own is None:
            self.by_name[name] = Commanded(config, self.deleted.get(name, -1) + 1)
            return ["created again"] * (name in self.deleted)
        old = own.config
        if own.is_live:
            own.config = config
        elif old.rules == RULES:
            payloads = {arm: text for arm, text in config.payloads.items() if arm in old.arms}
            own.config = replace(old, payloads=payloads, ends_ms=config.ends_ms)
        fields = "arms", "metrics", "traffic", "layer", "overrides", "exclude", "payloads", "ends_ms"
        fields += "covariates", "ratios"
        return [f"changed {each}" for each in fields if getattr(old, each) != getattr(own.config, each)]

    def _have_room(self, starting):
        live = {name: own.config for name, own in self.by_name.items() if own.is_live}
        layers = [c.layer for c in (live | {c.name: c for c in starting}).values() if c.layer]
        return not any(
            a.name == b.name and max(a.range[0], b.range[0]) < min(a.range[1], b.range[1])
            for a, b in combinations(layers, 2)
        )


def _may_follow(old, new):
    before, after = old.layer, new.layer
    keeps_its_units = before == after or (
        before
        and after
        and before.name == after.name
        and after.range[0] <= before.range[0] < before.range[1] <= after.range[1]
    )
    return bool(
        (old.window_ms, old.is_external, old.arms, old.metrics)
        == (new.window_ms, new.is_external, new.arms[: len(old.arms)], new.metrics[: len(old.metrics)])
        and (old.segments, old.personalise, old.ratios)
        == (new.segments, new.personalise, new.ratios[: len(old.ratios)])
        and keeps_its_units
    )


def _may_change(own, change):
    named = filter(None, [change.arm, *change.segments.values()])
    if any(arm not in own.config.arms or arm in own.disabled for arm in named):
        return False
    if not shipped_arms(own.config, change.arm, change.segments):
        return False
    if change.state in ENDED:
        return True
    if change.state == "shipping":
        return own.is_live
    return own.state in ("running", "paused") and not (
        change.state == "running" and own.is_over(change.at_ms)
    )


def was_asked_for(own, change):
    """Whether the operator's commands still call for this one of learn's."""
    if (own.state, own.arm, own.choices) == (change.state, change.arm, change.segments):
        return True
    if change.state == "paused":
        return own.state == "running" and own.config.ends_ms > 0
    return (own.state, own.arm, own.choices) == ("shipping", change.arm, change.segments)
