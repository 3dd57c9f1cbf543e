"""The guarantees hold under faults, and the checker notices when they do not."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.engine.assign import designs, inputs, snapshots
from stream_app.engine.assign import stage as assign_stage
from stream_app.engine.assign.decisions import REPEAT
from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.tables import SEGMENT_ROWS
from stream_app.engine.learn import learning as learn
from stream_app.engine.learn import stage as learn_stage
from stream_app.engine.route.progress import InputProgress
from stream_app.engine.route.stage import RouteStage
from stream_app.errors import FormatError
from tools.simulator.__main__ import run_seed
from tools.simulator.cluster import Topic
from tools.simulator.oracle import Violation
from tools.simulator.simulation import Simulation

EXERCISED = {
    *(
        f"{stage} {fault}"
        for stage in ("route", "assign", "learn")
        for fault in ("crashed", "zombie revived")
    ),
    "rows held back",
    *("old write landed again", "partition added", "topic recreated", "transaction held open"),
    *("future stamp", "past stamp", "HTTP exposure", "repeated row"),
    *("assign resumed", "handed over", "snapshot", "route waited for the table", "later event of a record"),
    *("refused by its sender", "refused by learn", "upgrade"),
    *("new", "sticky", "paused", "stopped", "shipped", "disabled", "window dropped"),
    *(
        "counted",
        "capped",
        "repeated id",
        "early",
        "after the window",
        "late",
        "waited too long",
        "unmatched",
    ),
    *("all workers stalled", "a block reported", "an unconfirmed block held the watermark", "delayed again"),
    *("saved by a delay", "came before a late decision"),
    *("on time by an outage", "undated and saved by an outage", "a producer's, so no outage helps"),
    *("skew allowed", "a metric's own window", "sighted after an upgrade"),
    *(f"sighted as {counter}" for counter in ("counted", "late", "early", "just_after")),
    *("uniform weights", "external weights", "external and not counted", "in two arms"),
    *("moved to an earlier ts", "moved to an earlier arrival", "several windows moved"),
    *("too late to move a window", "sighted again", "an outage was logged before its exposure"),
    *("counted for the experiment that it named", "for another experiment"),
    *("UUID folded", "UUID drawn as spelt", "outcome copied"),
    *(f"changed {field}" for field in ("arms", "metrics", "traffic", "layer", "ends_ms")),
    *(f"changed {field}" for field in ("overrides", "exclude", "payloads")),
    *("disable", "enable", "rollback", "restart", "delete", "created again"),
    *("paused by itself", "shipped by itself", "kept its arm while shipping", "shipped once it had closed"),
    *("override", "override of a disabled arm", "payload", "excluded"),
    *(f"excluded by {setting}" for setting in ("attribute", "traffic", "layer")),
    *("drawn in a later run", "drawn into an appended arm", "open when a length of window was appended"),
    *("refused for a deleted experiment", "routed for a deleted experiment"),
    *("its segment's tickets decided", "came back in another segment", "shipped its segment's arm"),
    *("external in a segment", "personalised among appended arms", "segmented with an appended metric"),
    *("closed with a covariate", "closed without its covariate", "closed with a ratio"),
    *("changed covariates", "changed ratios"),
}


def test_results_are_exact_whatever_fails():
    totals = sum(map(run_seed, [*range(60), 82]), Counter())
    assert totals.keys() == EXERCISED


@pytest.mark.long
def test_a_run_so_long_that_a_shards_tables_have_to_grow():
    assert len(Simulation(1).cluster.shard_logs) == 1
    assert run_seed(1, steps=15_000)["new"] > SEGMENT_ROWS


def count_repeated_tallies(patch):
    patch.setattr(learn, "_is_news", lambda row, record: True)


def skip_a_row(patch):
    fetch = Topic.fetch

    def fetch_all_but_one(*arguments):
        entries, position, end = fetch(*arguments)
        entries.pop(7, None)
        return entries, position, end

    patch.setattr(Topic, "fetch", fetch_all_but_one)


def forget_on_recovery(column_of):
    def recover(number, stored):
        durable = snapshots.DurableShard(number, stored)
        column_of(durable.shard)[:] = 0
        return durable

    return lambda patch: patch.setattr(assign_stage, "DurableShard", recover)


def draw_all_segments_alike(patch):
    adopt = Shard._adopt
    patch.setattr(
        Shard,
        "_adopt",
        lambda self, slot, epoch: adopt(
            self, slot, replace(epoch, segment_tickets=[epoch.tickets] * len(epoch.segment_tickets))
        ),
    )


def keep_shards_whose_output_was_lost(patch):
    step = assign_stage.AssignStage.step

    def hopeful_step(self, now_ms):
        writes = step(self, now_ms)
        writes.on_acknowledged()
        return writes

    patch.setattr(assign_stage.AssignStage, "step", hopeful_step)


def overlook_a_slow_acknowledgement(patch):
    step = assign_stage.AssignStage.step
    patch.setattr(
        assign_stage.AssignStage, "step", lambda *given: dataclasses.replace(step(*given), last_round=None)
    )


def confirm_what_is_not_published(patch):
    patch.setattr(assign_stage.AssignStage, "published", lambda self, number: self.positions.get(number))


def take_any_fetch_for_the_end(patch):
    advance = InputProgress.advance
    patch.setattr(InputProgress, "advance", lambda self, _, asked_ms: advance(self, self.position, asked_ms))


def believe_every_stamp(patch):
    fetched = InputProgress.fetched
    patch.setattr(InputProgress, "fetched", lambda self, at, end, ms, _: fetched(self, at, end, ms, ms + 500))


def trust_a_zombies_row(patch):
    def start(table, saved_through):
        table.restart_point.rows = {}
        return learn.Learn(table, saved_through)

    patch.setattr(learn_stage, "Learn", start)


def reverse_the_writes_of(stage):
    def plant(patch):
        step = stage.step

        def backwards(*arguments):
            if writes := step(*arguments):
                writes.rounds.reverse()
            return writes

        patch.setattr(stage, "step", backwards)

    return plant


def keep_one_event_of_a_record(patch):
    admit = inputs.admit
    patch.setattr(
        inputs, "admit", lambda header, block: np.where(block.rows["index"], REPEAT, admit(header, block))
    )


def trust_a_table_that_is_behind(patch):
    step = RouteStage.step

    def credulous(self, fetches, survey, now_ms):
        return step(self, fetches, survey and dataclasses.replace(survey, changelog_end=0), now_ms)

    patch.setattr(RouteStage, "step", credulous)


def count_an_earlier_runs_tallies(patch):
    count = learn.Learn._count

    def as_the_current_runs(self, position, record):
        count(
            self, position, replace(record, runs={name: row.config.run for name, row in self._rows.items()})
        )

    patch.setattr(learn.Learn, "_count", as_the_current_runs)


def have_shards_overlook(**setting):
    def plant(patch):
        describe = designs.describe
        patch.setattr(designs, "describe", lambda row, config: describe(row, replace(config, **setting)))

    return plant


@pytest.mark.long
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (count_repeated_tallies, "results for entered differ|an epoch was repeated|missed an epoch"),
        (skip_a_row, "a row was lost"),
        (forget_on_recovery(lambda shard: shard.units.heads), "decisions differ|repeated with other"),
        (forget_on_recovery(lambda shard: shard.windows.rows["segment"]), "in segment|tallies|other arms"),
        (
            forget_on_recovery(lambda shard: shard.covariates.rows["value"]),
            "a covariate or|repeated with other",
        ),
        (draw_all_segments_alike, "decisions differ"),
        (overlook_a_slow_acknowledgement, "a late decision cost"),
        (confirm_what_is_not_published, "a late decision cost"),
        (take_any_fetch_for_the_end, "wrong arrival"),
        (believe_every_stamp, "wrong arrival"),
        (trust_a_zombies_row, "differ|an epoch was repeated|not what the log gives"),
        (keep_shards_whose_output_was_lost, "decisions differ|tallies of|a late decision cost"),
        (
            reverse_the_writes_of(learn_stage.LearnStage),
            "first epoch|no epoch before it|missed an epoch|behind the shards",
        ),
        (keep_one_event_of_a_record, "decisions differ|tallies of|results for|sighted sums"),
        (trust_a_table_that_is_behind, "a valid event was refused|a row was lost|wrong arrival"),
        (count_an_earlier_runs_tallies, "results for|results so far|other arms or metrics"),
        (have_shards_overlook(traffic=1), "decisions differ"),
        (have_shards_overlook(run=0), "decisions differ"),
        (have_shards_overlook(first_epochs=()), "tallies of|sighted|results for"),
    ],
)
def test_the_checker_catches_a_planted_fault(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises((Violation, FormatError), match=complaint) as caught:
        list(map(run_seed, range(80)))
    assert "--first" in caught.value.__notes__[0]
