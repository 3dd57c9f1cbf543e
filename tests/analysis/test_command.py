import json
import os

import msgspec
import pytest
from typer.testing import CliRunner

from stream_app.cli import app
from stream_app.errors import ArmstreamError
from stream_app.model.status import Effect
from tools.support.workers import armstream


@pytest.fixture
def command(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('arm,clicks,n\nold,900,9000\n"[red]née, 2",200,1000\n', encoding="utf-8")
    return [
        "analyze",
        str(path),
        "--arm",
        "arm",
        "--reward",
        "clicks",
        "--count",
        "n",
        "--totals",
        "--range",
        "0,1",
    ]


def test_json_has_effects_as_in_the_status(command):
    result = CliRunner().invoke(app, [*command, "--split", 'old=90%, "[red]née, 2=10%"', "--json"])
    assert result.exit_code == 0
    (effect,) = msgspec.convert(json.loads(result.stdout)["effects"], list[Effect])
    assert (effect.metric, effect.arm, effect.versus) == ("clicks", "[red]née, 2", "old")
    assert 0 < effect.lower < effect.estimate == pytest.approx(0.1)


def test_table_keeps_names_as_text_and_says_what_it_assumed(command):
    output = CliRunner().invoke(app, [*command, "--control", "old"]).stdout
    assert "[red]née, 2 - old" in output
    assert "Assumes a fixed split" in output


def test_mismatch_exits_1_even_where_the_terminal_is_ascii(command):
    result = armstream(*command, "--split", "even", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (1, "")
    assert "Sample-ratio mismatch" in result.stdout


@pytest.mark.parametrize(
    ("option", "value"), [("--split", "50/50"), ("--split", "a=1,a=2"), ("--range", "500")]
)
def test_malformed_option_is_named(command, option, value):
    with pytest.raises(ArmstreamError, match=f"{option} is '{value}'"):
        CliRunner().invoke(app, [*command, option, value], catch_exceptions=False)
