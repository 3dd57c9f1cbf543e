"""The audit's findings in words."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby

from stream_app.audit.findings import Report
from stream_app.audit.story import Cause, CauseKind, Draw, Lengthening, OutcomeFate, Story, Window
from stream_app.engine.hashing import TICKETS
from stream_app.model import wording
from stream_app.model.events import UNIX_EPOCH
from stream_app.model.segments import label_of

_REASONS = {
    "new": "drawn",
    "sticky": "it keeps its arm",
    "paused": "the experiment was paused, so the control; not drawn, not counted",
    "stopped": "the experiment was stopped, so the control; not drawn, not counted",
    "shipped": "this arm was shipped; not drawn, not counted",
    "disabled": "its arm was disabled, so the control; it stays in its own arm's results",
    "override": "the experiment's overrides give it this arm; not drawn by this exposure",
    "excluded": "it does not take part, so the control; not drawn, not counted",
}
_CAUSES: dict[CauseKind, str] = {
    "attribute": "Its exposure had an attribute that is excluded{names}. The log does not say which.",
    "traffic": "Its point in the traffic is {point:,}, and those under {high:,} took part.",
    "layer": "Its point in the layer{names} is {point:,}, and those from {low:,} to under {high:,} were in.",
    "disabled_override": "The arm is that of its override{names}, not one that this exposure drew.",
    "shipping": "Only units with an open window still kept their arms, and it had none.",
    "open_while_shipping": "An arm was being shipped, but its window was still open.",
    "deleted": "Its exposure was taken for an experiment of this name that was then deleted.",
    "shipped_to_segment": "Segments were shipped their own arms, and this is that of its exposure's{names}.",
    "other_segment": "Its exposure was of another segment{names}; a unit stays in the one it was drawn in.",
}
_EXTERNAL_REASONS = {"new": "chosen by another system", "sticky": "it counts for this arm, whichever it saw"}
_FATES: dict[OutcomeFate, str] = {
    "counted": "counts",
    "late": "does not count: it arrived after the window's closing time",
    "repeated_id": "does not count: it repeats an id",
    "before_exposure": "does not count: its ts is before the exposure's, by more than clocks can explain",
    "after_window": "does not count: its ts is after the window",
    "too_early": "does not count: it arrived too long before the exposure to wait for it",
    "waiting": "waits for an exposure",
    "unmatched": "does not count: the unit was not drawn in this experiment",
    "other_metric": "does not count: this experiment has no such metric",
    "other_experiment": "does not count: it names another experiment",
    "dropped": "does not count: the experiment ended before the window closed",
    "metric_added_later": "does not count: the metric was appended after the unit was drawn",
    "redelivered": "ignored: the same input record was logged before",
}
_UNCHECKED = {"decisions": "expired from the topic", "tallies": "of records before the savepoint"}
_WINDOWS = {
    "open": "is open, and closes when the shard's watermark reaches {closes}; that is now at {watermark}",
    "closed": "closed to outcomes that arrived from {closes} on",
    "dropped": "was dropped, because the experiment ended before it closed",
}


def report_lines(report: Report) -> Iterator[str]:
    yield from _result_lines(report)
    if report.rewritten:
        yield (
            f"The export rewrote {wording.count(report.rewritten, 'record')} of format 1 to leave out "
            "forgotten ids, so its digest differs from the deployment's and from earlier ones."
        )


def _result_lines(report: Report) -> Iterator[str]:
    if report.counts is None:
        yield f"First difference: {report.difference}"
        return
    counts = report.counts
    yield f"No difference in {counts.exposures:,} exposures and {counts.outcomes:,} outcomes."
    for kind, compared in counts.outputs().items():
        unchecked = _UNCHECKED.get(kind, "of an older algorithm, taken as logged")
        notes = {"repeats": compared.repeats, "not yet published": compared.unpublished}
        extras = [
            f", {count:,} {note}"
            for note, count in (notes | {unchecked: compared.unchecked}).items()
            if count
        ]
        yield f"  {kind}: {compared.matched:,} match{''.join(extras)}"
    for status in report.experiments or []:
        yield f"  experiment {status.experiment!r}: {status.units:,} units, {status.closed:,} closed"
    if report.savepoint:
        yield f"Started from the savepoint at: {report.savepoint}"
    yield f"Digest: {report.digest}"


def story_lines(story: Story) -> Iterator[str]:
    yield f"Unit {story.unit!r} in experiment {story.experiment!r}, on shard {story.shard}"
    if len(story.runs) > 1 or story.is_set_aside:
        aside = ", which a restart or a deletion set aside" if story.is_set_aside else ", the current one"
        others = ", ".join(str(run) for run in story.runs if run != story.run)
        yield f"This is run {story.run}{aside}.{others and f' For another, give --run: {others}.'}"
    if story.logs_start is not None:
        yield f"Events before {_time(story.logs_start)} are gone: the logs start from a savepoint."
    yield from _decision_lines(story)
    if story.draw:
        yield from _attribute_lines(story.draw)
    if (draw := story.draw) and draw.ticket is None:
        yield f"\nDraw: another system chose {draw.arm!r}, with propensity {draw.propensity:.9f}."
        if draw.other_arms:
            yield f"  It also showed this unit {wording.names(list(map(repr, draw.other_arms)))}."
    elif draw:
        shared = f"epoch {draw.epoch} shared them so{' in its segment' * draw.is_personalised}"
        yield f"\nDraw: its ticket is {draw.ticket:,} of {TICKETS:,}, and {shared}:"
        width = max(len(repr(share.arm)) for share in draw.shares)
        without = "disabled" if draw.decision else "disabled, or appended later"
        for share in draw.shares:
            mark = "  <- its arm" if share.arm == draw.arm else ""
            tickets = f"tickets {share.first_ticket:>11,} to {share.last_ticket:>11,}{mark}"
            yield (
                f"  {share.arm!r:{width}}  propensity {share.propensity:.9f}  "
                f"{tickets if share.propensity else without}"
            )
    for window in story.windows:
        yield from _window_lines(story, window)
    if story.later_metrics:
        yield f"\nAppended after its draw, so not counting it: {', '.join(map(repr, story.later_metrics))}."
    so_far = " so far" if any(window.state == "open" for window in story.windows) else ""
    none = " none" if story.logs_start is None else " none in the logs"
    yield f"\nOutcomes{so_far}:{'' if story.outcomes else none}"
    for outcome in story.outcomes:
        id_ = "" if outcome.id is None else f", id {outcome.id!r}"
        yield (
            f"  {outcome.metric!r} = {outcome.value:.15g}{id_}, ts {_time(outcome.ts)}, "
            f"arrived {_time(outcome.arrival)}\n    {_FATES[outcome.fate]}"
        )
    if story.rewards:
        yield f"\nResult{so_far}:"
    for reward in story.rewards:
        capped = " (capped to the metric's range)" if reward.capped else ""
        yield f"  {reward.metric!r} = {reward.value:.15g}{capped}"


def _attribute_lines(draw: Draw) -> Iterator[str]:
    if draw.segment is not None:
        gone = "gone, except from its totals: the window closed before the logs start"
        yield f"\nSegment: {repr(label_of(draw.segment)) if draw.segment else gone}."
    if draw.covariates:
        values = (f"{value:.9g} for {metric!r}" for metric, value in draw.covariates.items())
        yield f"\nCovariates: {', '.join(values)}."


def _window_lines(story: Story, window: Window) -> Iterator[str]:
    of = f" of {', '.join(map(repr, window.metrics))}" if story.other_windows else ""
    times = "its times are gone"
    if window.start_ts is not None and window.end_ts is not None:
        about = "about " if window.closes_at is None else ""
        times = f"from {about}ts {_time(window.start_ts)} until {_time(window.end_ts)}"
    yield f"\nWindow{of}: {times}."
    if window.closes_at is None:
        yield "  It closed before the logs start. Its result is gone, except from its arm's totals."
        return
    closes = _time(window.lengthened.last_closes_at if window.lengthened else window.closes_at)
    yield f"  It {_WINDOWS[window.state].format(closes=closes, watermark=_time(story.watermark))}."
    if window.lengthened:
        yield from _lengthening_lines(window.lengthened, window.closes_at)
    if window.skew_ms:
        yield f"  A ts under {window.skew_ms / 1_000:g} s earlier counts too, unless it arrived first."


def _lengthening_lines(more: Lengthening, closes_at: int) -> Iterator[str]:
    yield f"  An outcome is on time if it arrives before {_time(closes_at)}, except that:"
    if more.decided_from is not None:
        yield (
            f"  - the decision was {wording.duration(more.delay_ms)} late, so one that arrived from "
            f"{_time(more.decided_from)} on has that much longer, for its ts and its arrival"
        )
    if more.retried_ms:
        later = wording.duration(more.retried_ms)
        yield f"  - after an outage, one that a worker timed, as over HTTP, may come {later} later in all"
    if more.undated_ms:
        yield f"  - if that one had no ts, its window is {wording.duration(more.undated_ms)} longer in all"


def _decision_lines(story: Story) -> Iterator[str]:
    none = " none; the log has no exposure of this unit" + " in this run" * (len(story.runs) > 1)
    if story.draw:
        none = " none in the logs; it was drawn before they start"
    yield f"\nDecisions:{'' if story.decisions else none}"
    causes = defaultdict[str, list[str]](list)
    for cause in story.causes:
        causes[cause.decision].append(f"    {_cause_line(cause)}")
    for (arm, reason, lines), alike in groupby(story.decisions, lambda d: (d.arm, d.reason, causes[d.id])):
        first, *others = alike
        more = f" (and {len(others):,} more, to {_time(others[-1].ts)})" if others else ""
        why = _EXTERNAL_REASONS.get(reason, "not counted") if story.is_external else _REASONS[reason]
        yield f"  {first.id} at {_time(first.ts)}{more}: {arm!r}, {reason}: {why}"
        yield from lines
    if story.redelivered_exposures:
        yield f"  Exposures ignored as repeats of an input record: {story.redelivered_exposures:,}"


def _cause_line(cause: Cause) -> str:
    low, high = cause.taking_part or (0, 0)
    names = f" ({' or '.join(map(repr, cause.names))})" if cause.names else ""
    return _CAUSES[cause.kind].format(names=names, point=cause.point, low=low, high=high)


def _time(ms: int) -> str:
    try:
        moment = UNIX_EPOCH + timedelta(milliseconds=ms)
    except OverflowError:
        return f"{ms} ms"
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
