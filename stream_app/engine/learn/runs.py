"""The runs of an experiment that restarts have set aside."""

from msgspec.structs import replace

from stream_app.engine.log.rows import EarlierRun, ExperimentRow
from stream_app.errors import ArmstreamError
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig
from stream_app.model.status import Run, Status


def number_of(config: ExperimentConfig) -> int:
    """As people count, from 1."""
    return config.run + 1


def is_earlier(row: ExperimentRow, run: int | None) -> bool:
    return run not in (None, number_of(row.config))


def earlier_runs_of(row: ExperimentRow) -> list[Run]:
    return [Run(number_of(each.config), each.created_ms, each.ended_ms) for each in row.earlier_runs]


def design_of(row: ExperimentRow, run: int | None) -> ExperimentConfig:
    return _find(row, run).config if is_earlier(row, run) else row.config


def earlier_status(row: ExperimentRow, run: int | None) -> Status:
    """As it stood at the restart, but with no advice, since commands now go to another run."""
    earlier = _find(row, run)
    status = earlier.status()
    step = f"None: a restart set this run aside at {wording.date_and_time(earlier.ended_ms)}."
    text = status.verdict.text.removesuffix(status.verdict.next_step) + step
    return replace(
        status,
        verdict=replace(status.verdict, text=text, next_step=step),
        set_aside_ms=earlier.ended_ms,
        earlier_runs=[each for each in earlier_runs_of(row) if each.run < number_of(earlier.config)],
    )


def _find(row: ExperimentRow, run: int | None) -> EarlierRun:
    for each in row.earlier_runs:
        if number_of(each.config) == run:
            return each
    last = number_of(row.config)
    kept = (
        f"runs {number_of(row.earlier_runs[0].config)} to {last}" if row.earlier_runs else f"only run {last}"
    )
    raise ArmstreamError(f"experiment {row.config.name!r} has no run {run}; it has {kept}")
