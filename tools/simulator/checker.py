"""Compares all that a settled cluster published with what the oracle expects."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from math import isclose
from struct import iter_unpack

from stream_app.engine.learn.figures import figures_of
from stream_app.engine.learn.learning import Learn
from stream_app.engine.learn.status import status_of
from stream_app.engine.log import cells
from stream_app.engine.log.records import Apply, Change, Command, Switch, Tallies, Upgrade, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, FRESH_PREFIX, RESTART_KEY, pack_row, read_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.config import RULES, with_current_rules
from tools.simulator.cluster import compacted
from tools.simulator.oracle import demand, expect
from tools.simulator.spellings import copies


def check(cluster):
    """Raise a Violation, or return the count of each rule that the run exercised."""
    expected = expect(cluster)
    records = [read_tally_record(data, position) for position, data in enumerate(cluster.tally_log)]
    _check_decisions(cluster, expected)
    _check_tallies(records, expected)
    # A reader who starts after compaction sees only the last row of each key.
    table = PolicyTable(compacted(cluster.policies))
    _check_inputs(cluster, expected, table)
    _check_copies(cluster, expected, table)
    _check_results(table, expected)
    _check_commands(records, table, expected)
    _check_replay(records, cluster)
    return +expected.cases + Counter(unmatched=expected.unmatched)


def _check_inputs(cluster, expected, table):
    refused, start = set(), table.sources.starts.get("tracks")
    for topic in cluster.topics.values():
        for number, entries in enumerate(topic.partitions):
            first = 0
            if topic.name == "tracks":
                has_start = start and start.topic_id == topic.id and number < len(start.offsets)
                first = start.offsets[number] if has_start else 0 if start else len(entries)
            for offset, entry in enumerate(entries):
                place, wanted = (topic.id, number, offset), entry.state == "committed" and offset >= first
                due = wanted and not topic.deleted
                for kind, events in (entry.events or {}).items():
                    for name in ((*place, kind, index) for index in range(len(events))):
                        demand(not due or name in expected.rows, "a row was lost", name)
                        demand(
                            wanted or name not in expected.rows,
                            "a row is from before its source's start",
                            name,
                        )
                if entry.events is None:
                    refused.add((*place, entry.value))
                    demand(
                        not due or (*place, entry.value) in cluster.dead_letters,
                        "a dead letter was lost",
                        place,
                    )
    demand(refused.issuperset(cluster.dead_letters), "a valid event was refused", cluster.dead_letters)


def _check_copies(cluster, expected, table):
    """Every table has had the first experiments. One of the first rules needs copies until it ends."""
    first = [table.experiments[name] for name, is_first in expected.unfolded.items() if is_first]
    if not any(row.state in ("running", "paused") for row in first):
        return
    for id_, number, offset, kind, index in expected.rows:
        if kind == "outcomes" and not cluster.topics[id_].deleted:
            event = cluster.topics[id_].partitions[number][offset].events[kind][index]
            for unit in copies(str(event["unit"])):
                demand((id_, number, offset, kind, index, unit) in expected.copies, "a copy was lost", event)


def _check_decisions(cluster, expected):
    published = {}
    for line in dict.fromkeys(cluster.decisions):
        decision = json.loads(line)
        demand(decision["id"] not in published, "a decision was repeated with other bytes", line)
        published[decision["id"]] = decision
    _demand_equal("decisions", published, expected.decisions, None)


def _check_tallies(records, expected):
    firsts, got = {}, {name: Counter() for name in ("entered", "closed", "sums", "squares", "capped")}
    for record in records:
        if isinstance(record, Tallies):
            first = firsts.setdefault((record.shard, record.position, record.part), record)
            demand(first == record, "tallies were repeated with other contents", first, record)
    for tally in (tally for record in firsts.values() for tally in record.tallies):
        drawn_with = expected.epochs[tally.experiment, tally.epoch].tickets
        demand(tally.tickets == drawn_with, "a tally has other propensities than its draws", tally)
        for arm, row in enumerate(cells.cells_of(tally).tolist()):
            cell = tally.experiment, tally.epoch, arm
            got["entered"][cell] += row[cells.ENTERED]
            for index, id_ in enumerate(tally.metrics):
                metric = expected.configs[tally.experiment].metrics[id_]
                got["closed"][*cell, metric.name] += row[cells.CLOSED]
                steps = Fraction(metric.steps_per_unit)
                square = (row[cells.SQUARES_HIGH][index] << cells.LOW_BITS) + row[cells.SQUARES_LOW][index]
                got["sums"][*cell, metric.name] += row[cells.SUMS][index] / steps
                got["squares"][*cell, metric.name] += square / steps**2
                got["capped"][*cell, metric.name] += row[cells.CAPPED][index]
    for name, numbers in got.items():
        _demand_equal(f"tallies of {name}", numbers, getattr(expected, name))
    _check_sightings(firsts.values(), expected)
    _check_drawn_times(firsts.values(), expected)
    _check_inverse_sums([tally for record in firsts.values() for tally in record.tallies], expected)


def _check_inverse_sums(tallies, expected):
    got, wanted = (
        defaultdict(list),
        defaultdict(list),
    )  # by cell: lists of the six numbers of a tally or a unit
    for tally in tallies:
        config, arms = expected.configs[tally.experiment], len(tally.tickets)
        demand(bool(tally.packed_inverse) == config.is_external, "inverse sums are misplaced", tally)
        has_closed = cells.cells_of(tally)[:, cells.CLOSED].any()
        metrics = [config.metrics[id_].name for id_ in tally.metrics] if has_closed else [None]
        for arm, numbers in enumerate(zip(*iter_unpack(f"<{arms}d", tally.packed_inverse), strict=True)):
            for index, metric in enumerate(metrics):
                own = numbers[3 + 3 * index :][:3] if has_closed else (0, 0, 0)
                got[tally.experiment, tally.epoch, arm, metric].append((*numbers[:3], *own))
    for (name, epoch, arm, metric), units in expected.weighed.items():
        for p, reward in units:
            wanted[name, epoch, arm, metric].append(
                (p, 1 / p, p**-2, reward / p, reward / p**2, (reward / p) ** 2)
            )
            if len(expected.configs[name].arms) == 2:  # it tells the other arm's propensity too
                wanted[name, epoch, 1 - arm, metric].append((1 - p, 0, 0, 0, 0, 0))
    for cell in dict.fromkeys([*wanted, *got]):
        pair = _added_up(got[cell]), _added_up(wanted[cell])
        is_close = all(isclose(*each, rel_tol=1e-9, abs_tol=1e-8) for each in zip(*pair, strict=True))
        demand(is_close, "inverse sums differ (where, published, expected)", cell, *pair)


def _added_up(inverse_sums):
    least, *others = zip((1, 0, 0, 0, 0, 0), *inverse_sums, strict=True)
    return min(least), *map(sum, others)


def _check_sightings(records, expected):
    sums, squares, counters = Counter(), Counter(), Counter()
    for sightings in (each for record in records for each in record.sightings):
        name = sightings.experiment
        for row in sightings.rows:
            metric, arm = expected.configs[name].metrics[row["metric"]], int(row["arm"])
            cell, parts = (
                (name, int(row["epoch"]), arm, metric.name),
                metric.steps_per_unit * cells.PARTS_OF_A_STEP,
            )
            sums[cell] += row["sum"] / parts
            squares[cell] += row["squares"] / parts**2
            for counter in ("counted", "late", "early", "just_after"):
                counters[name, arm, metric.name, counter] += int(row[counter])
    _demand_close("sighted sums", sums, expected.sighted_sums)
    _demand_close("sighted squares", squares, expected.sighted_squares)
    _demand_equal("sighted outcomes", counters, expected.counters)


def _check_drawn_times(records, expected):
    for record in records:
        for tally in record.tallies:
            arrivals = expected.arrivals[record.shard, tally.experiment, tally.epoch]
            may_lack_it = expected.first_rules[tally.experiment, tally.epoch]
            demand(
                tally.drawn_ms in arrivals or (may_lack_it and not tally.drawn_ms), "a wrong drawn_ms", tally
            )


def _check_results(table, expected):
    got = {name: Counter() for name in ("entered", "closed", "sums", "capped", "late", "outside")}
    so_far = Counter()
    for name, row in table.experiments.items():
        for arm in status_of(row).arms:
            so_far.update(
                {(name, row.config.arms.index(arm.arm), m): total for m, total in arm.so_far.items()}
            )
        got["late"][name], got["outside"][name] = row.late, row.outside_window
        for arm in range(len(row.config.arms)):
            got["entered"][name, arm], got["closed"][name, arm] = row.units[arm], row.closed[arm]
            for metric, sums, capped in zip(row.config.metrics, row.sums, row.capped, strict=True):
                got["sums"][name, arm, metric.name] = sums[arm] / Fraction(metric.steps_per_unit)
                got["capped"][name, metric.name] = capped
    for name, kept in {"entered": (0, 2), "closed": (0, 2), "sums": (0, 2, 3), "capped": (0, 3)}.items():
        wanted = Counter()
        for cell, number in getattr(expected, name).items():
            if name == "closed" and cell[3] != expected.configs[cell[0]].metrics[0].name:
                continue
            wanted[tuple(cell[index] for index in kept)] += number
        _demand_equal(f"results for {name}", got[name], wanted)
    _check_so_far(so_far, table, expected)
    in_two_arms = {name: status_of(row).units_in_two_arms for name, row in table.experiments.items()}
    _demand_equal("units in two arms", in_two_arms, expected.in_two_arms)
    _demand_equal("results for late", got["late"], expected.late)
    _demand_equal("results outside the window", got["outside"], expected.outside_window)
    unmatched = table.checkpoint.unmatched
    demand(unmatched == expected.unmatched, "results for unmatched differ", unmatched, expected.unmatched)


def _check_so_far(so_far, table, expected):
    """Once every window has closed, it is the total. What an ended experiment dropped may still be in it."""
    wanted = Counter()
    for (name, _, arm, metric), total in expected.sums.items():
        wanted[name, arm, metric] += total
    live = {name for name, row in table.experiments.items() if row.state in ("running", "paused")}
    _demand_close(
        "results so far", *({k: v for k, v in each.items() if k[0] in live} for each in (so_far, wanted))
    )


@dataclass
class _Commanded:
    """What the accepted commands make of an experiment."""

    config: object
    state: tuple = ("running", None)
    disabled: set = field(default_factory=set)

    @property
    def is_live(self):
        return self.state[0] in ("running", "paused")


def _is_allowed(command, experiments):
    match command:
        case Apply():
            known = [each for each in command.experiments if each.name in experiments]
            return all(experiments[each.name].config.window_ms == each.window_ms for each in known)
        case Change():
            own = experiments[command.experiment]
            return command.arm not in own.disabled and (
                own.is_live or own.state == (command.state, command.arm)
            )
        case Switch():
            own = experiments[command.experiment]
            return own.is_live and not own.config.is_external
    return True


def _obey(command, experiments):
    match command:
        case Apply():
            for config in command.experiments:
                if experiments.setdefault(config.name, _Commanded(config)).is_live:
                    experiments[config.name].config = config
        case Change():
            experiments[command.experiment].state = command.state, command.arm
        case Switch() if command.disabled:
            own = experiments[command.experiment]
            own.config, own.disabled = with_current_rules(own.config), own.disabled | {command.arm}
        case Switch():
            experiments[command.experiment].disabled.discard(command.arm)
        case Upgrade():
            for own in (own for own in experiments.values() if own.is_live):
                own.config = with_current_rules(own.config)


def _check_commands(records, table, expected):
    experiments = {}
    for position, record in enumerate(records):
        if not isinstance(record, Command):
            continue
        accepted = _is_allowed(record, experiments) and not record.refusal
        demand(table.receipt(position).accepted == accepted, "a command has the wrong receipt", position)
        expected.cases["refused by its sender" if record.refusal else "refused by learn"] += not accepted
        expected.cases["upgrade"] += isinstance(record, Upgrade)
        if accepted:
            _obey(record, experiments)
    demand(
        experiments.keys() == table.experiments.keys(), "a refused command made an experiment", experiments
    )
    for name, own in experiments.items():
        row, state = table.experiments[name], own.state
        epoch = expected.epochs[name, row.epoch]
        shipped = row.config.arms[epoch.shipped_arm] if epoch.state == "shipped" else None
        demand((epoch.state, shipped) == state and row.config == own.config, "a command was lost", name)
        without = {arm for arm, tickets in zip(row.config.arms, epoch.tickets, strict=True) if not tickets}
        demand(without == own.disabled, "the arms without tickets are not the disabled ones", epoch, own)
        demand(not own.is_live or row.config.rules == RULES, "an experiment was never upgraded", name)
        demand((name, row.epoch + 1) not in expected.epochs, "the table is behind the shards", name)
        live = table.rows[f"policy/{name}"]
        shares = [
            arm == epoch.shipped_arm if state[0] in ("stopped", "shipped") else tickets / 10**9
            for arm, tickets in enumerate(epoch.tickets)
        ]
        # With no weights, another system's split is given as it was when the row was written.
        is_unknown = own.is_live and row.config.is_external and not row.config.weights
        is_current = is_unknown or list(live.propensities.values()) == shares
        demand(live.epoch == row.epoch and is_current, "a live policy is stale", live)


def _check_replay(records, cluster):
    learn, rows, fresh = Learn(PolicyTable()), {}, defaultdict(list)
    for key, data in cluster.policies:
        if key.startswith(FRESH_PREFIX):
            row = read_row(key, data)
            fresh[row.position] += row.figures.items()
    for position, record in enumerate(records):
        rows |= learn.apply(position, record).rows
        for name, figures in fresh[position]:
            demand(figures == figures_of(read_row(name, rows[name])), "wrong fresh figures", name, position)
    rows[CHECKPOINT_KEY] = pack_row(read_row(CHECKPOINT_KEY, rows[CHECKPOINT_KEY]).ahead_of_rows())
    for key, data in compacted(cluster.policies).items():
        # learn writes a live policy again if it starts without one, and then from a later row.
        may_be_older = key.startswith(("policy/", FRESH_PREFIX, RESTART_KEY))
        demand(may_be_older or data == rows[key], "a policy row is not what the log gives", key)


def _demand_close(what, got, wanted):
    for key in dict.fromkeys([*wanted, *got]):
        pair = got.get(key, 0), float(wanted.get(key, 0))
        demand(abs(pair[0] - pair[1]) < 1e-6, f"{what} differ (where, published, expected)", key, *pair)


def _demand_equal(what, got, wanted, absent=0):
    for key in dict.fromkeys([*wanted, *got]):
        pair = got.get(key, absent), wanted.get(key, absent)
        demand(pair[0] == pair[1], f"{what} differ (where, published, expected)", key, *pair)
