"""Renders an experiment's report, and the list of experiments."""

import base64
import hashlib
import math
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import jinja2

from stream_app.engine.log.rows import ExperimentRow
from stream_app.model import wording
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import Status
from stream_app.views.effects import effects_table
from stream_app.views.html import charts
from stream_app.views.verdict import regret_sentence, verdict_of

EXPERIMENTS_A_PAGE = 50
REFRESH_S = 10

_STYLE = (files(__package__) / "templates/style.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
# Nothing may load or run but this one style sheet. The page carries the policy too, for when it is a file.
CONTENT_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; form-action 'none'"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(style=_STYLE, policy=CONTENT_POLICY, say=wording, Axis=charts.Axis)


def report_page(row: ExperimentRow, status: Status, now_ms: int, *, live: bool = False) -> str:
    """A live page links to the list, and reloads itself until the experiment ends."""
    return _render(
        "report.html",
        refreshes=live and status.state not in FINAL_STATES,
        live=live,
        now_ms=now_ms,
        config=row.config,
        created_ms=row.created_ms,
        status=status,
        verdict=verdict_of(row.config, status),
        colours=charts.colours(row),
        effects=effects_table(row.config.arms, row.config.metrics, status.effects),
        history=charts.history(row) if status.closed else None,
        regret_sentence=regret_sentence(row.config, status),
    )


def page_count(experiments: int) -> int:
    return max(1, math.ceil(experiments / EXPERIMENTS_A_PAGE))


def list_page(
    experiments: Mapping[str, ExperimentRow], status_of: Callable[[ExperimentRow], Status], page: int
) -> str:
    """Unfinished experiments come first. Only those on the page have their status computed."""
    ordered = sorted(experiments.values(), key=lambda row: (row.state in FINAL_STATES, row.config.name))
    shown = [(row, status_of(row)) for row in ordered[(page - 1) * EXPERIMENTS_A_PAGE :][:EXPERIMENTS_A_PAGE]]
    return _render(
        "list.html",
        refreshes=True,
        rows=[(status, verdict_of(row.config, status)) for row, status in shown],
        total=len(ordered),
        page=page,
        pages=page_count(len(ordered)),
    )


def missing_page(message: str) -> str:
    return _render("missing.html", refreshes=False, message=message)


def _render(template: str, *, refreshes: bool, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(refresh_s=REFRESH_S if refreshes else None, **values)
