"""The experiments that events are checked against, with no deployment."""

from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.config import build_experiment


def experiments_named(*names, **settings):
    table = {"arms": ["a", "b"], "metrics": [{"name": "purchase"}], "window": "1m", **settings}
    return {name: ExperimentRow.new(build_experiment(name, table), 0) for name in names}
