"""armstream forget"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO

import typer

from stream_app.cli.experiment import execute
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.errors import ArmstreamError

# Their hashes then fit the 1 MB that any broker takes in a record.
MAX_UNITS = 100_000


@with_option_groups
def forget(
    target: Target,
    units: Annotated[
        list[str] | None,
        typer.Argument(help=f"Units' ids, up to {MAX_UNITS:,}; - reads standard input.", metavar="UNIT"),
    ] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option("--file", metavar="FILE", help="More ids, one a line; - is standard input."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Erase units from explain and new exports, and within the retention from all storage. Totals stay."""
    from stream_app.engine import uuids
    from stream_app.engine.log.records import Forget
    from stream_app.runtime.clock import wall_ms

    given = _ids(units or [], file)
    ids = set(map(uuids.folded, given))
    with target.open() as deployment:
        spellings, at_ms = {unit: {unit} for unit in sorted(ids)}, wall_ms()
        # A row does not say whether its earlier runs, or a deleted experiment, drew UUIDs as they were spelt.
        rows = deployment.table().stored_experiments().values()
        if any(row.config.run or not row.folds_uuids for row in rows):
            for unit in given:
                spellings[uuids.folded(unit)].update(uuids.usual_spellings(unit))
        for spelt, count in _in_commands(spellings.values()):
            execute(deployment, Forget(at_ms, _keys(spelt, deployment.shards), count))
        table, outside = deployment.table(), deployment.topics_left_alone()
    retention_ms = table.retention.retention_ms
    overriding = [
        name
        for name, row in sorted(table.experiments.items())
        for configs in [(row.config, *(run.config for run in row.earlier_runs))]
        if any(uuids.folded(unit.encode()) in ids for config in configs for unit in config.overrides)
    ]
    gone_by_ms = at_ms + retention_ms if retention_ms else None
    if as_json:
        print_json(
            {
                "units": len(ids),
                "gone_by_ms": gone_by_ms,
                "topics_outside": outside,
                "overridden_in": overriding,
            }
        )
    else:
        typer.echo("\n".join(_lines(len(ids), gone_by_ms, outside, target)))
    if overriding:
        typer.echo(
            f"Warning: the overrides of {', '.join(map(repr, overriding))} name a forgotten unit. An id in a "
            "definition is not erased: it stays in exports, backups and the history of commands.",
            err=True,
        )


def _ids(arguments: list[str], file: BinaryIO | None) -> set[bytes]:
    from stream_app.cli.unit_lists import checked, units_in

    ids = {checked(unit, f"unit {n} of the arguments") for n, unit in enumerate(arguments, 1) if unit != "-"}
    for listed in filter(None, [file, sys.stdin.buffer if "-" in arguments else None]):
        ids.update(units_in(listed))
    if not ids:
        raise ArmstreamError("no unit was given; name some, or give --file FILE, or - for standard input")
    if len(ids) > MAX_UNITS:
        raise ArmstreamError(f"these are {len(ids):,} units; forget at most {MAX_UNITS:,} at a time")
    return ids


def _in_commands(spellings: Iterable[set[bytes]]) -> Iterator[tuple[set[bytes], int]]:
    """As many ids as fit a record, and the number of units whose spellings they are."""
    ids, units = set[bytes](), 0
    for own in spellings:
        if len(ids) + len(own) > MAX_UNITS:
            yield ids, units
            ids, units = set(), 0
        ids |= own
        units += 1
    yield ids, units


def _keys(ids: set[bytes], shards: int) -> dict[int, list[int]]:
    from stream_app.engine.keys import locate

    by_shard = defaultdict(list)
    for shard, key in sorted(zip(*(column.tolist() for column in locate(ids, shards)), strict=True)):
        by_shard[shard].append(key)
    return dict(by_shard)


def _lines(count: int, gone_by_ms: int | None, outside: list[str], target: Target) -> Iterator[str]:
    from stream_app.model import wording

    yield f"Forgot {wording.count(count, 'unit')}: gone from explain and from new exports. Totals stay."
    ids = "Its id" if count == 1 else "Their ids"
    if gone_by_ms:
        yield (
            f"{ids} will be in no {'topic' if target.broker else 'file'} of armstream's by "
            f"{wording.date_and_time(gone_by_ms)}, if a worker runs with --retention until then."
        )
    else:
        stored = (
            "the input, shard, decisions, replies and dead-letter topics" if target.broker else target.folder
        )
        yield f"No retention is in force. {ids} will stay in {stored}, until you either:"
        yield "  - run the worker with --retention, such as --retention 30d; or"
        yield "  - run `armstream backup`, which keeps no ids, and `restore`, then delete this deployment."
    topics = f"the topics {', '.join(outside)}; " if outside else ""
    yield f"Yours to erase: {topics}earlier archives and other copies; and decisions that your services kept."
