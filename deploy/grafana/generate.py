"""Writes dashboards/armstream.json. Run `python deploy/grafana/generate.py` after a change here."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

from stream_app.views.verdict_style import TONES

OUTPUT = Path(__file__).parent / "dashboards/armstream.json"
SOURCE = options.DataSourceRef("prometheus", "${datasource}")

# Grafana's default escaping breaks on a name with a quote in it, so the format is given.
JOB = "job=${job:doublequote}"
EXPERIMENT = JOB + ", experiment=${experiment:doublequote}"
METRIC = EXPERIMENT + ", metric=${metric:doublequote}"
SEGMENT = EXPERIMENT + ", segment=${segment:doublequote}"
PAIR = EXPERIMENT + ", pair=${pair:doublequote}"

Queries = dict[str, str]  # expressions by legend


def result(name: str, by: str = "experiment", where: str = EXPERIMENT) -> str:
    """An experiment's series as one line, whichever worker exported it at the time."""
    return f"max by ({by}) (armstream_{name}{{{where}}})"


def rate(name: str, by: str = "job", where: str = JOB) -> str:
    return f"sum by ({by}) (rate(armstream_{name}{{{where}}}[$__rate_interval]))"


def targets(queries: Queries, *, instant: bool = False) -> list[prometheus.Dataquery]:
    built = [
        prometheus.Dataquery().datasource(SOURCE).ref_id(chr(ord("A") + n)).expr(expr).legend_format(legend)
        for n, (legend, expr) in enumerate(queries.items())
    ]
    return [query.instant() if instant else query.range() for query in built]


def colours(*steps: tuple[float | None, str]) -> dashboard.ThresholdsConfig:
    thresholds = [model.Threshold(value=value, color=colour) for value, colour in steps]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def figure(title: str, description: str, queries: Queries) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([*targets(queries, instant=True)])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .thresholds(colours((None, "text")))
        .unit("locale")
        .span(4)
        .height(4)
    )


def words(title: str, description: str, legend: str, series: str, otherwise: str, *shades: str) -> stat.Panel:
    """Shows the legend of each series. A value of 1 picks the first of `shades`, 2 the second, and so on."""
    # In this text mode Grafana ignores its own text for no value, so that is a series too.
    queries = {legend: series, otherwise: f"0 * absent({series})"}
    panel = figure(title, description, queries).text_mode(options.BigValueTextMode.NAME)
    return panel.thresholds(colours((None, "text"), *enumerate(shades, 1)))


def graph(title: str, description: str, queries: Queries, unit: str = "short") -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([*targets(queries)])
        .unit(unit)
        .show_points(options.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        .span(8)
        .height(8)
    )


def banded(panel: timeseries.Panel) -> timeseries.Panel:
    """Shades between the series named lower and upper."""
    setting = model.DynamicConfigValue
    blue, no_line = setting("color", {"mode": "fixed", "fixedColor": "blue"}), setting("custom.lineWidth", 0)
    shade = [setting("custom.fillBelowTo", "lower"), setting("custom.fillOpacity", 20)]
    return (
        panel.override_by_name("estimate", [blue, setting("custom.lineWidth", 2)])
        .override_by_name("lower", [blue, no_line])
        .override_by_name("upper", [blue, no_line, *shade])
    )


def timeline(title: str, description: str, queries: Queries, states: dict[str, str]) -> statetimeline.Panel:
    """`states` gives the word and the colour for 0, and then for 1."""
    meanings = {
        str(value): model.ValueMappingResult(text=word, color=colour)
        for value, (word, colour) in enumerate(states.items())
    }
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([*targets(queries)])
        .mappings([model.ValueMap(options=meanings)])
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .span(8)
        .height(8)
    )


def picker(label: str, series: str, *, repeats: bool = False) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    everything = model.VariableOption(selected=True, text="All", value="$__all")
    return variable.multi(True).include_all(True).current(everything) if repeats else variable


def verdict_tile() -> stat.Panel:
    headline = result("verdict_info", "headline")
    shades = {"blue": "hopeful", "green": "good", "orange": "caution", "red": "bad"}
    toned = []
    for value, tone in enumerate(shades.values(), 1):
        kinds = "|".join(kind for kind in TONES if TONES[kind] == tone)
        of_kinds = f'{EXPERIMENT}, kind=~"{kinds}"'
        toned.append(f"({value} * {headline} and on () armstream_verdict{{{of_kinds}}})")
    series = " or ".join([*toned, f"0 * {headline}"])
    return words("Verdict", "The report page has the details.", "{{headline}}", series, "no data", *shades)


def tiles() -> list[stat.Panel]:
    return [
        verdict_tile().span(10),
        words("Next step", "", "{{next_step}}", result("verdict_info", "next_step"), "no data").span(14),
        words("State", "", "{{state}}", f"{result('experiment_state', 'state')} == 1", "no data", "blue"),
        words(
            "Warnings",
            "Checks of the data, the sample ratio among them. The report page says what each one found.",
            "{{code}}",
            f"{result('warning', 'code')} == 1",
            "none",
            "red",
        ),
        words(
            "Disabled arms",
            "Their units get the control. The report page says why.",
            "{{arm}}",
            f"{result('arm_disabled', 'arm')} == 1",
            "none",
            "red",
        ),
        figure("Units", "Units drawn into an arm.", {"units": f"sum({result('units_total', 'arm')})"}),
        figure(
            "Closed units",
            "Units whose window for the first metric has passed. Only these count in the results.",
            {"closed": f"sum({result('closed_units_total', 'arm')})"},
        ),
        figure(
            "First results",
            "When the first unit closes, or closed.",
            {"first results": f"{result('first_results_timestamp_seconds')} * 1000"},
        )
        .unit("dateTimeFromNow")
        .no_value("no unit yet"),
    ]


def experiment_panels() -> list[timeseries.Panel | statetimeline.Panel]:
    regret = {part: result(f"regret_{part}") for part in ("estimate", "lower", "upper")}
    return [
        graph(
            "Allocation",
            "Each arm's chance of getting a new unit.",
            {"{{arm}}": result("propensity", "arm")},
            "percentunit",
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(70)
        .min(0)
        .max(1),
        timeline(
            "Active arms",
            "Out means disabled, or beaten on the optimised metric. A beaten arm keeps some traffic.",
            {"{{arm}}": result("arm_active", "arm")},
            {"out": "gray", "active": "green"},
        ),
        banded(
            graph(
                "Regret",
                "What went to arms other than the leader, in the optimised metric's unit. "
                "It ends once effects have changed over time.",
                regret | {"even split": result("regret_even_split")},
            )
        ),
        timeline(
            "Watched metrics",
            "Harmed means that the arm's whole interval against the control is on the metric's bad side.",
            {"{{metric}}: {{arm}}": result("harmed", "metric, arm")},
            {"no harm shown": "gray", "harmed": "red"},
        ).no_value("no watched metric"),
        graph(
            "Lift over the control",
            "Estimates only. The rows below show what is certain.",
            {"{{metric}}: {{arm}}": result("lift_estimate", "metric, arm")},
            "percentunit",
        ),
        graph(
            "Late outcomes and capped units",
            "Many late outcomes call for a longer grace, and many capped units for a wider range.",
            {
                "late outcomes": rate("late_outcomes_total", where=EXPERIMENT),
                "outside the window": rate("outside_window_outcomes_total", where=EXPERIMENT),
                "capped: {{metric}}": rate("capped_units_total", "metric", EXPERIMENT),
            },
            "cps",
        ),
    ]


def so_far_panels() -> list[timeseries.Panel]:
    totals = result("so_far", "arm", METRIC)
    caveat = "Open windows are included, so an arm whose outcomes come sooner looks better for now."
    mix = "With personalise, each arm also has its own mix of segments."
    units = f"{result('appended_metric_units_total', 'arm', METRIC)} or {result('units_total', 'arm')}"
    per_unit = f"{totals} / (({units}) > 0)"
    return [
        graph("Total so far (not yet evidence)", caveat, {"{{arm}}": totals}).span(12),
        graph(
            "So far per unit entered (not yet evidence)", f"{caveat} {mix}", {"{{arm}}": per_unit}, "none"
        ).span(12),
    ]


def effect_panel() -> timeseries.Panel:
    of_pair = f"and on (arm, versus) armstream_pair_info{{{PAIR}}}"
    families = {part: f"effect_{part}" for part in ("estimate", "lower", "upper")}
    families["recent"] = "recent_effect_estimate"
    queries = {
        legend: f"{result(name, 'arm, versus', METRIC)} {of_pair}" for legend, name in families.items()
    }
    description = (
        "The first arm minus the second. The band stays valid however often you look. "
        "The orange line is the estimate for the latest period alone."
    )
    orange = model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "orange"})
    return (
        banded(graph("$pair", description, queries, "none"))
        .override_by_name("recent", [orange])
        .thresholds(colours((None, "transparent"), (0, "text")))
        .thresholds_style(common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.DASHED))
        .axis_soft_min(0)
        .axis_soft_max(0)
        .repeat("pair")
        .repeat_direction("h")
        .max_per_row(3)
        .span(24)
    )


def segment_panels() -> list[stat.Panel | timeseries.Panel]:
    parts, of_metric = ("estimate", "lower", "upper"), SEGMENT + ", metric=${metric:doublequote}"
    optimised = f'and on (metric) armstream_metric_info{{{EXPERIMENT}, role="optimised"}}'
    estimates = f"{result('segment_effect_estimate', 'segment, metric, arm')} {optimised}"
    return [
        words(
            "Segments that disagree",
            "For each, this arm is proven to be better than the overall leader.",
            "{{segment}}: {{arm}}",
            result("segment_dissent", "segment, arm"),
            "none",
            "orange",
        ).span(10),
        words(
            "Verdict for $segment",
            "",
            "{{kind}}; best arm: {{best_arm}}",
            result("segment_verdict", "kind, best_arm", SEGMENT),
            "no data",
        ).span(8),
        figure(
            "Segments left out",
            "Past the bound on series, the smallest lack those of watched metrics, or all.",
            {"{{series}}": result("segments_left_out", "series")},
        )
        .thresholds(colours((None, "text"), (1, "orange")))
        .span(6),
        graph(
            "Effects by segment",
            "Estimates over the control, on the optimised metric. Pick a segment for its intervals.",
            {"{{segment}}: {{arm}}": estimates},
            "none",
        ).span(12),
        banded(
            graph(
                "Gain over the best single arm",
                "Of giving each segment its best arm. There is none while one arm looks the best for all.",
                {part: result(f"segment_gain_{part}") for part in parts},
                "none",
            )
        ).span(12),
        graph("Units of $segment", "", {"{{arm}}": result("segment_units_total", "arm", SEGMENT)}).span(12),
        graph(
            "Allocation in $segment",
            "Each arm's chance of getting a new unit of the segment.",
            {"{{arm}}": result("segment_propensity", "arm", SEGMENT)},
            "percentunit",
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(70)
        .span(12),
        graph(
            "$metric in $segment",
            "Each arm minus the control. The intervals of all segments hold together.",
            {f"{{{{arm}}}}: {part}": result(f"segment_effect_{part}", "arm", of_metric) for part in parts},
            "none",
        )
        .repeat("metric")
        .repeat_direction("h")
        .max_per_row(3)
        .span(24),
    ]


def pipeline_panels() -> list[timeseries.Panel]:
    def quantile(share: float, name: str, by: str = "le") -> str:
        return f"histogram_quantile({share}, {rate(f'{name}_seconds_bucket', by)})"

    return [
        graph(
            "Events",
            "Valid events. An unmatched outcome's unit was in no experiment that has its metric.",
            {"{{kind}}": rate("events_total", "kind"), "unmatched": rate("unmatched_outcomes_total")},
            "cps",
        ),
        graph(
            "Lag",
            "Unread records, by topic. The embedded runtime has none.",
            {"{{topic}}": f"sum by (topic) (armstream_lag_records{{{JOB}}})"},
        ),
        graph(
            "Watermark age",
            "How far the slowest shard is behind the clock. When idle it swings up to half a minute.",
            {"slowest shard": f"time() - min(armstream_watermark_timestamp_seconds{{{JOB}}} > 0)"},
            "s",
        ),
        graph(
            "Decision latency",
            "From an exposure's arrival to its decision being durable.",
            {"median": quantile(0.5, "decision_latency"), "p99": quantile(0.99, "decision_latency")},
            "s",
        ),
        graph(
            "HTTP latency, p99", "", {"{{route}}": quantile(0.99, "http_request_duration", "le, route")}, "s"
        ),
        graph(
            "HTTP answers", "", {"{{status}}": rate("http_request_duration_seconds_count", "status")}, "reqps"
        ),
        graph(
            "Dead letters",
            "Refused events, by reason, and events that Kafka removed unread.",
            {"{{reason}}": rate("dead_letters_total", "reason"), "expired": rate("expired_records_total")},
            "cps",
        ),
        graph(
            "Workers",
            "Exactly one worker should run learn.",
            {"ready": f"sum(armstream_ready{{{JOB}}})", "learning": f"sum(armstream_learner{{{JOB}}})"},
        ).min(0),
        graph("Memory", "", {"{{instance}}": f"process_resident_memory_bytes{{{JOB}}}"}, "bytes").min(0),
    ]


def dashboard_json() -> str:
    board = (
        dashboard.Dashboard("armstream")
        .uid("armstream")
        .tags(["armstream"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(picker("job", "armstream_ready"))
        .with_variable(picker("experiment", f"armstream_epoch{{{JOB}}}"))
        .with_variable(picker("metric", f"armstream_metric_info{{{EXPERIMENT}}}", repeats=True))
        .with_variable(picker("pair", f"armstream_pair_info{{{EXPERIMENT}}}", repeats=True))
        .with_variable(picker("segment", f"armstream_segment_verdict{{{EXPERIMENT}}}"))
    )
    segments = dashboard.Row("Segments").collapsed(True)  # most experiments have none
    for each in segment_panels():
        segments.with_panel(each)
    for row, panels in (
        (dashboard.Row("Experiment"), [*tiles(), *experiment_panels()]),
        (dashboard.Row("Metric: $metric").repeat("metric"), [*so_far_panels(), effect_panel()]),
        (segments, []),
        (dashboard.Row("Pipeline"), pipeline_panels()),
    ):
        board.with_row(row)
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    nested = [inner for outer in built.panels or [] for inner in getattr(outer, "panels", [])]
    for number, numbered in enumerate([*(built.panels or []), *nested], 1):
        numbered.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(dashboard_json())
