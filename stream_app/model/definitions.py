"""The experiments file."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stream_app.errors import ArmstreamError
from stream_app.model.config import (
    MAX_NAME_CHARS,
    MAX_RUNS,
    ExperimentConfig,
    build_experiment,
    refuse_unknown_keys,
    suggestion,
)
from stream_app.model.sources import MAX_SOURCES, Source, build_source


@dataclass(frozen=True)
class Definitions:
    experiments: list[ExperimentConfig]
    sources: list[Source]

    def cautions(self) -> Iterator[str]:
        """What is allowed, and probably not meant."""
        for config in self.experiments:
            for metric in config.reported:
                # What is never negative cannot fall by more than all of itself.
                unlikely = 1 if metric.better == "higher" and metric.range[0] == 0 else 5
                if (guardrail := metric.guardrail or 0) >= unlikely:
                    yield (
                        f"experiment {config.name!r}: the guardrail of {metric.name!r} allows a harm of "
                        f"{guardrail:,.0%}; for {guardrail:g}%, write {guardrail / 100:g}"
                    )
        spellings: dict[str, str] = {}
        for layer in sorted({config.layer.name for config in self.experiments if config.layer}):
            if (other := spellings.setdefault(re.sub(r"[\W_]", "", layer.casefold()), layer)) != layer:
                yield f"{other!r} and {layer!r} are two layers, which share units; spell them alike"
        known = {metric.name for config in self.experiments for metric in config.metrics}
        for source in self.sources:
            what = f"source {source.name!r}"
            if any(not rule.arm for rule in source.exposures) and source.topic and source.start == "earliest":
                yield f"{what}: past exposures are drawn now, and count for arms that nobody saw"
            for rule in source.exposures:
                named = [each for each in self.experiments if rule.experiment_name in (None, each.name)]
                if named and all(each.is_external != bool(rule.arm) for each in named):
                    yield f"{what}: " + (
                        'exposures with an arm are refused unless their experiment has policy = "external"'
                        if rule.arm
                        else "exposures of an external experiment are refused unless their rule has arm"
                    )
                for config in (
                    each for each in named if each.name == rule.experiment_name or len(named) == 1
                ):
                    for name in sorted(
                        {*config.segments, *config.covariates.values()} - rule.attributes.keys()
                    ):
                        yield f"{what}: a rule lacks the attribute {name!r}, which {config.name!r} reads"
            for name in sorted({rule.metric for rule in source.outcomes} - known) if known else ():
                hint = suggestion(name, known)
                yield f"{what}: no experiment of this file has the metric {name!r}{hint}"


def parse_definitions(text: str) -> Definitions:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoting the line shows a pasted character that an editor hides, such as a no-break space.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1][:MAX_NAME_CHARS] if place else None
        raise ArmstreamError(f"not valid TOML: {error}" + (f": {line!r}" if line else "")) from None
    refuse_unknown_keys(document, ["experiments", "sources"])
    experiments = [build_experiment(*each) for each in _tables(document, "experiments", MAX_RUNS)]
    sources = [build_source(*each) for each in _tables(document, "sources", MAX_SOURCES)]
    if not (experiments or sources):
        raise ArmstreamError("there is no [experiments.NAME] table, and no [sources.NAME] table")
    return Definitions(experiments, sources)


def _tables(document: dict[str, Any], section: str, limit: int) -> list[tuple[str, Any]]:
    tables = document.get(section, {})
    if not isinstance(tables, dict):
        raise ArmstreamError(f"there is no [{section}.NAME] table")
    if len(tables) > limit:
        raise ArmstreamError(f"there are {len(tables)} {section}; the limit is {limit}")
    return list(tables.items())
