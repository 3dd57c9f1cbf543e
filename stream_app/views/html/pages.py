"""Renders an experiment's report, and the list of experiments."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import jinja2

from stream_app.engine.learn.runs import design_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model import wording
from stream_app.model.published import Receipt
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import Status
from stream_app.views import design, segments
from stream_app.views.commands import sender
from stream_app.views.effects import effects_table
from stream_app.views.html import charts
from stream_app.views.html.colours import arm_colours
from stream_app.views.html.listing import Group, StatusesOf, in_order
from stream_app.views.piles import Pile
from stream_app.views.regret import regret_sentence
from stream_app.views.so_far import first_results, so_far
from stream_app.views.verdict_style import details_beside_warnings, tone_of

EXPERIMENTS_A_PAGE = 50
COMMANDS_A_PAGE = 50
# With more rows of effects than this, the watched metrics start folded.
MAX_ROWS_UNFOLDED = 12
MAX_SEGMENTS_UNFOLDED = 12
MAX_ROWS_OF_SEGMENTS = 300  # of the effects of those that are given in full


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE = _asset("style.css")
_SCRIPT = _asset("idiomorph.min.js") + _asset("live.js")
# Nothing may load or run but the one style sheet. The page carries its policy too, for when it is a file.
_STILL_POLICY = f"default-src 'none'; style-src {_hash(_STYLE)}; base-uri 'none'; form-action 'none'"
CONTENT_POLICY = f"{_STILL_POLICY}; script-src {_hash(_SCRIPT)}; connect-src 'self'"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(
    style=_STYLE, script=_SCRIPT, say=wording, design=design, so_far=so_far, tone_of=tone_of, Axis=charts.Axis
)


def report_page(
    row: ExperimentRow,
    status: Status,
    now_ms: int,
    receipts: Sequence[Receipt] = (),
    *,
    live: bool = False,
    ready: bool = True,
) -> str:
    """A live page links to the list, and updates itself. `ready` is whether its worker is."""
    config, is_present = design_of(row, status.run), status.set_aside_ms is None
    effects, colours = effects_table(config, status), arm_colours(config.arms)
    query = {"experiment": config.name} | ({} if is_present else {"run": str(status.run)})
    lines, rows_each = segments.segment_lines(config, status), sum(len(rows) for _, rows in effects)
    detailed = lines[: min(MAX_SEGMENTS_UNFOLDED, MAX_ROWS_OF_SEGMENTS // rows_each)]
    return _render(
        "report.html",
        source=f"?{urlencode(query)}" if live else None,
        ready=ready,
        now_ms=now_ms,
        config=config,
        receipts=receipts,
        most_commands=COMMANDS_A_PAGE,
        sender=sender,
        status=status,
        details=details_beside_warnings(status),
        colours=dict(zip(config.arms, colours, strict=True)),
        effects=effects if any(each.estimate is not None for each in status.effects) else None,
        crowded=rows_each > MAX_ROWS_UNFOLDED,
        segments=lines,
        most_segments=MAX_SEGMENTS_UNFOLDED,
        detailed=[(line, effects_table(config, line.own)) for line in detailed],
        segment_remarks=segments.remarks(config, status),
        shipped=segments.shipped_arms(status),
        history=charts.history(row, colours) if status.closed and is_present else None,
        regret_sentence=regret_sentence(config, status),
        first_results=first_results(status, now_ms),
    )


def page_count(experiments: int) -> int:
    return max(1, math.ceil(experiments / EXPERIMENTS_A_PAGE))


def list_page(
    experiments: Mapping[str, ExperimentRow],
    statuses_of: StatusesOf,
    page: int,
    *,
    ready: bool = True,
    piles: Sequence[Pile] = (),
) -> str:
    groups: dict[Group, list[Status]] = {}
    start = (page - 1) * EXPERIMENTS_A_PAGE
    # Ended experiments pile up over the years, so only those on this page are judged.
    statuses = statuses_of(row for row in experiments.values() if row.state not in FINAL_STATES)
    shown = in_order(experiments.values(), statuses)[start : start + EXPERIMENTS_A_PAGE]
    statuses |= statuses_of(row for group, row in shown if group == Group.ENDED)
    for group, row in shown:
        groups.setdefault(group, []).append(statuses[row.config.name])
    return _render(
        "list.html",
        source=f"?page={page}",
        ready=ready,
        piles=piles,
        groups=groups,
        total=len(experiments),
        page=page,
        pages=page_count(len(experiments)),
    )


def problem_page(title: str, message: str, *, retries: bool = False) -> str:
    """One that `retries` gives way to the page that was asked for, once the worker can serve it."""
    return _render("problem.html", source="" if retries else None, ready=True, title=title, message=message)


def _render(template: str, *, source: str | None, **values: Any) -> str:
    """`source` is the query that the page updates itself from. Empty is the address's own; None is never."""
    policy = _STILL_POLICY if source is None else CONTENT_POLICY
    return _TEMPLATES.get_template(template).render(source=source, policy=policy, **values)
