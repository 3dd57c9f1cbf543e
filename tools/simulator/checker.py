"""Compares all that a settled cluster published with what the oracle expects."""

import json
from collections import Counter, defaultdict
from fractions import Fraction
from math import isclose
from struct import iter_unpack

from msgspec.structs import replace

from stream_app.engine.learn.figures import figures_of
from stream_app.engine.learn.learning import Learn
from stream_app.engine.learn.status import status_of
from stream_app.engine.log import cells
from stream_app.engine.log.records import Change, Command, Tallies, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY, FRESH_PREFIX, RESTART_KEY, pack_row, read_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.config import RULES
from tools.simulator.attributes import segments_of, shipped_arms
from tools.simulator.cluster import compacted
from tools.simulator.commanded import Experiments, was_asked_for
from tools.simulator.details import extras_of, in_segments
from tools.simulator.oracle import demand, expect, may_be_refused, run_of
from tools.simulator.spellings import copies


def check(cluster):
    """Raise a Violation, or return the count of each rule that the run exercised."""
    expected = expect(cluster)
    records = [read_tally_record(data, position) for position, data in enumerate(cluster.tally_log)]
    _check_decisions(cluster, expected)
    _check_tallies(records, expected)
    # A reader who starts after compaction sees only the last row of each key.
    table = PolicyTable(compacted(cluster.policies))
    commanded = _check_receipts(records, table, expected)
    _check_inputs(cluster, expected, table, commanded.deleted)
    _check_copies(cluster, expected, table)
    _check_results(table, expected)
    _check_experiments(commanded, table, expected, cluster.now_ms)
    _check_earlier_runs(commanded, records, table, expected)
    _check_replay(records, cluster)
    return +expected.cases + Counter(unmatched=expected.unmatched)


def _check_inputs(cluster, expected, table, deleted):
    refused, letters, start = set(), set(cluster.dead_letters), table.sources.starts.get("tracks")
    for topic in cluster.topics.values():
        for number, entries in enumerate(topic.partitions):
            first = 0
            if topic.name == "tracks":
                has_start = start and start.topic_id == topic.id and number < len(start.offsets)
                first = start.offsets[number] if has_start else 0 if start else len(entries)
            for offset, entry in enumerate(entries):
                place, wanted = (topic.id, number, offset), entry.state == "committed" and offset >= first
                due = wanted and not topic.deleted
                is_excused = may_be_refused(entry, deleted) or (*place, entry.value) in cluster.misled_letters
                if entry.events and is_excused and (*place, entry.value) in letters:
                    expected.cases["refused for a deleted experiment"] += 1
                    refused.add((*place, entry.value))
                    continue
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
                        not due or (*place, entry.value) in letters,
                        "a dead letter was lost",
                        place,
                    )
    demand(letters <= refused, "a valid event was refused", letters - refused)
    for event in cluster.refused_requests:
        demand(event["experiment"] in deleted, "a valid request was refused", event)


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


def _first_tallies(records):
    """By position in the tally log."""
    firsts = {}
    for position, record in enumerate(records):
        if isinstance(record, Tallies):
            _, first = firsts.setdefault((record.shard, record.position, record.part), (position, record))
            demand(first == record, "tallies were repeated with other contents", first, record)
    return dict(firsts.values())


def _of_segment(records, segment, expected):
    """As if its units were the only ones. None stands for all."""
    if segment is None:
        return records
    narrowed = []
    for record in records:
        tallies = [own[segment] for own in map(in_segments, record.tallies) if segment in own]
        sightings = [
            replace(seen, packed_rows=seen.rows[seen.rows["segment"] == segment].tobytes())
            for seen in record.sightings
            if expected.configs[seen.experiment, record.runs.get(seen.experiment, 0)].segments
        ]
        narrowed.append(replace(record, tallies=tallies, sightings=sightings))
    return narrowed


def _add_up_tallies(records, expected, segment=None):
    records = _of_segment(records, segment, expected)
    got = {name: Counter() for name in ("entered", "closed", "sums", "squares", "capped")}
    for record, tally in ((each, tally) for each in records for tally in each.tallies):
        then, run = _design_of(tally, expected), _run_of(tally, expected)
        demand(record.runs.get(tally.experiment, 0) == then.run, "a tally is of another run", record)
        epoch = expected.epochs[tally.experiment, tally.epoch]
        personal = epoch.segment_tickets if segment is None else epoch.segment_tickets[segment:][:1]
        drawn_with = [min(own) for own in zip(*personal, strict=True)] or epoch.tickets
        drawn_with = drawn_with + [0] * (len(tally.tickets) - len(drawn_with))  # for arms appended since
        demand(tally.tickets == drawn_with, "a tally has other propensities than its draws", tally)
        for arm, row in enumerate(cells.cells_of(tally).tolist()):
            cell = run, tally.epoch, arm
            got["entered"][cell] += row[cells.ENTERED]
            for index, id_ in enumerate(tally.metrics):
                metric = expected.configs[run].metrics[id_]
                got["closed"][*cell, metric.name] += row[cells.CLOSED] * (id_ < len(then.metrics))
                steps = Fraction(metric.steps_per_unit)
                square = (row[cells.SQUARES_HIGH][index] << cells.LOW_BITS) + row[cells.SQUARES_LOW][index]
                got["sums"][*cell, metric.name] += row[cells.SUMS][index] / steps
                got["squares"][*cell, metric.name] += square / steps**2
                got["capped"][*cell, metric.name] += row[cells.CAPPED][index]
    return got


def _design_of(tally, expected):
    """When its units were drawn."""
    return expected.designs[tally.experiment, tally.epoch]


def _run_of(tally, expected):
    return run_of(_design_of(tally, expected))


def _check_tallies(records, expected):
    firsts = _first_tallies(records).values()
    most_segments = max(len(segments_of(config)) for config in expected.configs.values())
    for segment in (None, *range(most_segments)):
        wanted = expected if segment is None else expected.by_segment[segment]
        got, where = (
            _add_up_tallies(firsts, expected, segment),
            f" in segment {segment}" * (segment is not None),
        )
        # A restart may come before the last units are reported.
        for cell, most in wanted.unreported.items():
            got["entered"][cell] += min(max(wanted.entered[cell] - got["entered"][cell], 0), most)
        for name, numbers in got.items():
            _demand_equal(f"tallies of {name}{where}", numbers, getattr(wanted, name))
        own = _of_segment(firsts, segment, expected)
        _check_sightings(own, expected, wanted)
        _check_inverse_sums([tally for record in own for tally in record.tallies], expected, wanted)
    _check_drawn_times(firsts, expected)
    _check_extras([tally for record in firsts for tally in record.tallies], expected)


def _check_extras(tallies, expected):
    got = defaultdict(list)
    for tally in tallies:
        run, counting = _run_of(tally, expected), len(_design_of(tally, expected).metrics)
        last_ids = {f"covariate{id_}": id_ for id_ in tally.metrics}
        last_ids |= {f"ratio{n}": max(r.of, r.per) for n, r in enumerate(expected.configs[run].ratios)}
        for name, segment, arm, numbers in extras_of(tally):
            if not name.startswith("reach") and last_ids[name] < counting:
                got[run, tally.epoch, arm, segment, name].append(numbers)
    for cell in dict.fromkeys([*expected.terms, *got]):
        pair = [dict(enumerate(map(sum, zip(*rows[cell], strict=True)))) for rows in (got, expected.terms)]
        if cell in expected.with_wild_values:  # only the units and their rewards are certain
            pair = [{n: each.get(n, 0) for n in (0, 4)} for each in pair]
        is_close = all(isclose(pair[0].get(n, 0), pair[1].get(n, 0), abs_tol=1e-6) for n in pair[0] | pair[1])
        demand(is_close, "sums for a covariate or a ratio differ (where, published, expected)", cell, *pair)


def _check_inverse_sums(tallies, expected, counts):
    # By cell: lists of the six numbers of a tally or a unit.
    got, wanted = defaultdict(list), defaultdict(list)
    for tally in tallies:
        then, arms = _design_of(tally, expected), len(tally.tickets)
        demand(bool(tally.packed_inverse) == then.is_external, "inverse sums are misplaced", tally)
        has_closed = cells.cells_of(tally)[:, cells.CLOSED].any()
        names = [then.metrics[id_].name for id_ in tally.metrics if id_ < len(then.metrics)]
        for arm, numbers in enumerate(zip(*iter_unpack(f"<{arms}d", tally.packed_inverse), strict=True)):
            for index, metric in enumerate(names if has_closed else [None]):
                own = numbers[3 + 3 * index :][:3] if has_closed else (0, 0, 0)
                got[run_of(then), tally.epoch, arm, metric].append((*numbers[:3], *own))
    for (run, epoch, arm, metric), units in counts.weighed.items():
        for p, reward in units:
            wanted[run, epoch, arm, metric].append(
                (p, 1 / p, p**-2, reward / p, reward / p**2, (reward / p) ** 2)
            )
            if len(expected.designs[run[0], epoch].arms) == 2:  # it tells the other arm's propensity too
                wanted[run, epoch, 1 - arm, metric].append((1 - p, 0, 0, 0, 0, 0))
    unreported = {(run, epoch, None) for run, epoch, _ in +counts.unreported}
    for cell in dict.fromkeys([*wanted, *got]):
        run, epoch, _, metric = cell
        pair = _added_up(got[cell]), _added_up(wanted[cell])
        if len(expected.designs[run[0], epoch].arms) == 2 < len(expected.configs[run].arms):
            pair = [each[1:] for each in pair]  # only the tallies made before the third arm tell that
        is_close = all(isclose(*each, rel_tol=1e-9, abs_tol=1e-8) for each in zip(*pair, strict=True))
        is_close |= (run, epoch, metric) in unreported
        demand(is_close, "inverse sums differ (where, published, expected)", cell, *pair)


def _added_up(inverse_sums):
    least, *others = zip((1, 0, 0, 0, 0, 0), *inverse_sums, strict=True)
    return min(least), *map(sum, others)


def _check_sightings(records, expected, wanted):
    sums, squares, counters = Counter(), Counter(), Counter()
    for record, sightings in ((each, seen) for each in records for seen in each.sightings):
        run = sightings.experiment, record.runs.get(sightings.experiment, 0)
        for row in sightings.rows:
            metric, arm = expected.configs[run].metrics[row["metric"]], int(row["arm"])
            cell, parts = (
                (run, int(row["epoch"]), arm, metric.name),
                metric.steps_per_unit * cells.PARTS_OF_A_STEP,
            )
            sums[cell] += row["sum"] / parts
            squares[cell] += row["squares"] / parts**2
            for counter in ("counted", "late", "early", "just_after"):
                counters[run, arm, metric.name, counter] += int(row[counter])
    _demand_close("sighted sums", sums, wanted.sighted_sums)
    _demand_close("sighted squares", squares, wanted.sighted_squares)
    if wanted is expected:  # an outcome that comes after its unit has closed is of no segment
        _demand_equal("sighted outcomes", counters, expected.counters)


def _check_drawn_times(records, expected):
    for record in records:
        for tally in record.tallies:
            arrivals = expected.arrivals[record.shard, _run_of(tally, expected), tally.epoch]
            may_lack_it = _design_of(tally, expected).rules == 1
            demand(
                tally.drawn_ms in arrivals or (may_lack_it and not tally.drawn_ms), "a wrong drawn_ms", tally
            )


def _by_arm(cells_, run, metric=None):
    totals = Counter()
    for (own, _, arm, *rest), number in cells_.items():
        totals[arm] += number * (own == run and rest == [metric] * bool(metric))
    return totals


def _check_figures(status, config, wanted):
    """`wanted` has cells, as the oracle's."""
    run, arms = run_of(config), dict(enumerate(status.arms))
    entered, closed = _by_arm(wanted["entered"], run), _by_arm(wanted["closed"], run, config.metrics[0].name)
    _demand_equal("results for entered", {n: arm.units for n, arm in arms.items()}, entered)
    _demand_equal("results for closed", {n: arm.closed for n, arm in arms.items()}, closed)
    for name in (metric.name for metric in config.metrics):
        sums = {arm: float(total) for arm, total in _by_arm(wanted["sums"], run, name).items()}
        _demand_equal("results for sums", {n: arm.totals[name] for n, arm in arms.items()}, sums)


def _check_segments(status, config, expected):
    found = [{f"{name}={value}" for name, value in each.segment.items()} for each in status.segments]
    demand(found == segments_of(config) * bool(config.segments), "results for other segments", found)
    for id_, own in enumerate(status.segments):
        counts = expected.by_segment[id_]
        _check_figures(own, config, vars(counts))
        for metric in config.metrics if status.state in ("running", "paused") else ():
            so_far = {n: arm.so_far[metric.name] for n, arm in enumerate(own.arms)}
            _demand_close("results so far", so_far, _by_arm(counts.sums, run_of(config), metric.name))


def _check_results(table, expected):
    for name, row in table.experiments.items():
        run, status = run_of(row.config), status_of(row)
        _check_figures(status, row.config, vars(expected))
        _check_segments(status, row.config, expected)
        for id_, metric in enumerate(row.config.metrics):
            capped = _by_arm(expected.capped, run, metric.name).total()
            demand(row.capped[id_] == capped, "results for capped differ", run, row.capped, capped)
            counted = {
                cell: units
                for cell, units in expected.entered.items()
                if cell[0] == run and id_ < len(expected.designs[name, cell[1]].metrics)
            }
            units = dict(enumerate(row.units_by_metric()[id_]))
            _demand_equal("results for a metric's units", units, _by_arm(counted, run))
            # Once every window has closed, it is the total. What an ended one dropped may still be in it.
            if row.state in ("running", "paused"):
                so_far = {n: arm.so_far.get(metric.name, 0) for n, arm in enumerate(status.arms)}
                _demand_close("results so far", so_far, _by_arm(expected.sums, run, metric.name))
        got = {
            "late": row.late,
            "outside_window": row.outside_window,
            "in_two_arms": status.units_in_two_arms,
        }
        _demand_equal(f"results for {run}", got, {each: getattr(expected, each)[run] for each in got})
    unmatched = table.checkpoint.unmatched
    demand(unmatched == expected.unmatched, "results for unmatched differ", unmatched, expected.unmatched)


def _check_earlier_runs(commanded, records, table, expected):
    """Each has what the tally log held at its restart."""
    firsts = _first_tallies(records)
    for name, own in commanded.by_name.items():
        kept = {each.config.run: each for each in table.experiments[name].earlier_runs}
        demand(kept.keys() == own.set_aside_at.keys(), "an earlier run was lost", name, list(kept))
        for number, restart in own.set_aside_at.items():
            before, status = [each for at, each in firsts.items() if at < restart], kept[number].status()
            for segment, figures in [(None, status), *enumerate(status.segments)]:
                _check_figures(figures, kept[number].config, _add_up_tallies(before, expected, segment))


def _check_receipts(records, table, expected):
    commanded = Experiments()
    for position, record in enumerate(records):
        if not isinstance(record, Command):
            continue
        allowed, accepted = commanded.allow(record) and not record.refusal, table.receipt(position).accepted
        if allowed and isinstance(record, Change) and record.by == "schedule":
            # Only learn knows whether it is still due.
            allowed = accepted and was_asked_for(commanded.by_name[record.experiment], record)
        demand(accepted == allowed, "a command has the wrong receipt", table.receipt(position))
        expected.cases["refused by its sender" if record.refusal else "refused by learn"] += not accepted
        if accepted:
            expected.cases.update(commanded.obey(position, record))
    return commanded


def _check_experiments(commanded, table, expected, now_ms):
    names = commanded.by_name.keys()
    demand(names == table.experiments.keys(), "other experiments than were commanded", names)
    for name, own in commanded.by_name.items():
        row = table.experiments[name]
        epoch = expected.epochs[name, row.epoch]
        shipped = row.config.arms[epoch.shipped_arm] if epoch.state == "shipped" else None
        demand(own.state != "shipping", "an experiment was never shipped", name)
        demand(own.state != "running" or not own.is_over(now_ms), "an experiment ran past its end", name)
        found = epoch.state, shipped, row.config.run, row.config.as_written()
        demand(found == (own.state, own.arm, own.run, own.config), "a command was lost", found, own)
        demand(row.config == expected.designs[name, row.epoch], "the shards have another design", name)
        without = {arm for arm, tickets in zip(row.config.arms, epoch.tickets, strict=True) if not tickets}
        demand(without == own.disabled, "the arms without tickets are not the disabled ones", epoch, own)
        demand(not own.is_live or row.config.rules == RULES, "an experiment was never upgraded", name)
        demand((name, row.epoch + 1) not in expected.epochs, "the table is behind the shards", name)
        arms = shipped_arms(own.config, own.arm, own.choices) if own.choices else []
        demand(
            [own.config.arms[arm] for arm in epoch.segment_arms] == arms, "a segment's arm was lost", epoch
        )
        _check_live_policy(table.rows[f"policy/{name}"], epoch, own)


def _check_live_policy(live, epoch, own):
    def shares(tickets, shipped):
        return [count / 10**9 if own.is_live else arm == shipped for arm, count in enumerate(tickets)]

    by_segment = [shares(epoch.tickets, arm) for arm in epoch.segment_arms]
    by_segment += [shares(tickets, None) for tickets in epoch.segment_tickets if own.is_live]
    demand((live.epoch, live.segments or []) == (epoch.number, by_segment), "a live policy is stale", live)
    found = list(live.propensities.values())
    if own.config.is_external and not own.config.weights:
        is_right = not found
    elif epoch.segment_arms:  # they go by the units that had been counted
        in_use = {arm for arm, share in enumerate(found) if share}
        is_right = isclose(sum(found), 1) and in_use == set(epoch.segment_arms)
    else:
        is_right = found == shares(epoch.tickets, epoch.shipped_arm)
    demand(is_right, "a live policy is stale", live)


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
