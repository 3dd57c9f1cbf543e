"""All that a snapshot holds of a shard."""

from stream_app.engine.assign import designs, tables
from stream_app.engine.log.records import Rows
from stream_app.engine.log.snapshots import ShardHeader

_TABLES = (
    "experiments",
    "epoch_arms",
    "units",
    "windows",
    "outcomes",
    "totals",
    "unconfirmed",
    "outages",
    "covariates",
)


class ShardState:
    def __init__(self, header: ShardHeader, stored: dict[str, Rows] | None = None) -> None:
        """Takes the `stored` tables out of their dict, so that each is freed once it is copied."""
        self.header = header
        self.experiments = tables.Table(tables.EXPERIMENT)
        self.epoch_arms = tables.Table(tables.EPOCH_ARM)
        self.units = tables.KeyedTable(tables.UNIT)
        self.windows = tables.WindowTable(tables.WINDOW)
        self.outcomes = tables.KeyedTable(tables.OUTCOME)
        self.totals = tables.KeyedTable(tables.TOTAL)
        self.unconfirmed = tables.Table(tables.UNCONFIRMED)
        self.outages = tables.Table(tables.OUTAGE)
        self.covariates = tables.Table(tables.COVARIATE)
        for name, table in self.tables().items():
            if stored and name in stored:
                table.load(stored.pop(name))
        # An older snapshot lacks some of these columns.
        for row, config in zip(self.experiments.rows, header.configs, strict=True):
            designs.describe(row, config)

    def tables(self) -> dict[str, tables.Table]:
        return {name: getattr(self, name) for name in _TABLES}
