"""docs/configuration.md against the command line and the experiments file that it describes."""

import re

import msgspec
import typer.main

from stream_app.cli import app
from stream_app.cli.experiment import MAX_FILE_BYTES
from stream_app.model import audience, config, segments
from stream_app.model.definitions import parse_definitions
from stream_app.stats.policies import POLICIES
from tools.kafka.local import REPO

PAGE = (REPO / "docs/configuration.md").read_text()


def rows(first_heading):
    """The cells, without their backticks, of every table whose first column has this heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", PAGE, re.M)
    lines = "".join(tables).replace("`", "").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def options(command=None, name=None):
    """(command's name, option) for every option of every command."""
    command = command or typer.main.get_command(app)
    yield from ((name, option) for option in command.params if option.opts[0].startswith("--"))
    for child_name, child in getattr(command, "commands", {}).items():
        yield from options(child, child_name)


def test_every_setting_is_listed_with_its_variable_and_default():
    listed = {flag: (variable, default) for flag, variable, default, _ in rows("Flag")}
    settings = {option.opts[0]: option for _, option in options() if option.envvar}
    assert listed.keys() == settings.keys()
    for flag, option in settings.items():
        assert listed[flag][0] == option.envvar
        assert option.default is None or listed[flag][1] == str(option.default)


def test_every_other_flag_is_listed_under_its_command():
    listed = {(command, flag) for command, flags, _ in rows("Command") for flag in flags.split(", ")}
    others = {(name, option.opts[0]) for name, option in options() if not option.envvar}
    assert listed == {(name, flag) for name, flag in others if flag not in ("--json", "--version")}
    assert "worker" not in {name for name, _ in others}, "each of a worker's flags has a variable"


def test_the_keys_and_their_defaults_are_those_of_the_parser():
    (example,) = parse_definitions(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1]).experiments
    keys = {key: row for key, *row in rows("Key")}
    fields = set(example.__struct_fields__) - {"name", "ratios", "rules", "run", "first_arms", "first_epochs"}
    assert keys.keys() == {field.removesuffix("_ms") for field in fields}
    assert [key for own, *_ in rows("Key of a metric") for key in own.split(", ")] == [
        field.removesuffix("_ms") for field in config.Ratio.__struct_fields__
    ]
    (segmented,) = parse_definitions(re.findall(r"```toml\n(.*?)```", PAGE, re.S)[1]).experiments
    assert segmented.segment_count == 6
    assert all(f"`{policy}`" in PAGE for policy in POLICIES)
    defaults = "".join(
        f"{key} = {row[0]}\n"
        for key, row in keys.items()
        if row[0] not in ("required", "none", "see meaning")
    )
    assert parse_definitions(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1] + defaults).experiments == [
        example
    ]
    for field in fields:
        value = getattr(example, field) * 2 if field in ("arms", "metrics") else ()
        is_frozen = config.frozen_field_changed(example, msgspec.structs.replace(example, **{field: value}))
        assert keys[field.removesuffix("_ms")][1] == ("No" if is_frozen else "Yes")


def test_the_limits_are_those_in_force():
    day_ms = config.UNIT_MS["d"]
    (shards,) = {option.max for _, option in options() if option.opts == ["--shards"]}
    assert [int(limit.replace(",", "")) for _, limit in rows("What")] == [
        config.MAX_EXPERIMENTS,
        config.MAX_RUNS,
        config.MAX_ARMS,
        config.MAX_METRICS,
        config.MAX_RATIOS,
        config.MAX_COVARIATES,
        segments.MAX_SEGMENTS,
        config.MAX_SEGMENTED_SIZE,
        segments.MAX_VALUE_CHARS,
        config.MAX_WINDOWS,
        config.MAX_NAME_CHARS,
        audience.MAX_OVERRIDES,
        audience.MAX_EXCLUDED_VALUES,
        audience.MAX_PAYLOAD_BYTES,
        config.MAX_DESCRIPTION_CHARS,
        config.MAX_DEFINITION_BYTES >> 10,
        config.MAX_WINDOW_MS // day_ms,
        config.MAX_GRACE_MS // day_ms,
        MAX_FILE_BYTES >> 20,
        shards,
    ]
