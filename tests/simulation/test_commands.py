import json
import re
import shlex

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from stream_app.cli import app
from stream_app.errors import ArmstreamError
from tools.studies.page import ROOT

SMALL = "simulate --units 2000 --runs 20 --epochs 10"


def run(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_json_has_the_first_policy_on_top_and_null_for_no_winner():
    printed = json.loads(
        run(f"{SMALL} --means .1,.11 --policy uniform,ucb --policy thompson --frontier --json")
    )
    assert printed["regret"] == pytest.approx(10, rel=0.05)
    assert printed["max_pair_error"] > 0
    assert (printed["miscoverage"], printed["units_to_winner"]) == (0, None)
    assert [study["policy"] for study in printed["studies"]] == ["uniform", "ucb", "thompson"]
    assert [printed["frontier"][end]["exploration_decay"] for end in (0, -1)] == [0, 1]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("arms", ["--means 0,0", "--means 1,2,3 --rewards revenue --delay 3 --drift .2"])
def test_plot_is_drawn(tmp_path, arms):
    assert "exp3eg" in run(f"{SMALL} {arms} --plot {tmp_path / 'study.png'}")
    assert imread(tmp_path / "study.png").std() > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--means 3%,4%", "write numbers with commas"),
        ("--means .1,.2 --policy exp3eg,best", "policy is 'best'"),
        ("--means .1,.2 --days 9 --change .1,.2", "write a day and the means"),
        ("--means .1,.2 --days 9 --change 3:.1,.2 --change 3.0:.2,.1", "day 3 has two changes"),
        ("--means .1,.2 --days 9 --weekend sat", "weekend is 'sat'"),
        ("--means .1,.2 --segment .2,.1", "write a share and the means"),
        ("--means .1,.2 --plot study.txt", "plot is study.txt"),
        ("--means .1,.2 --plot no/such/study.png", "a folder that exists"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArmstreamError, match=message):
        run(f"{SMALL} {options}")


def test_calendar_flags_reach_the_study():
    flags = "--cycle none --window 1d --mean-delays 1h,2h --better lower --watched .01,.2 --change 5:.1,.4"
    printed = json.loads(
        run(f"simulate --means .2,.1 --units-per-day 2000 --days 10 --runs 10 --epochs 40 {flags} --json")
    )
    assert (printed["units"], printed["even_split_regret"]) == (20_000, pytest.approx(2000))
    assert printed["days_to_winner"] < 2 < 6 <= printed["days_to_withdrawal"] < 9
    assert printed["days_to_alarm"] < 2


def test_personalise_adds_a_study_before_the_policies_with_the_same_segments():
    printed = json.loads(run(f"{SMALL} --means .1,.2 --segment .25:.2,.1 --personalise --policy ucb --json"))
    assert [(each["policy"], each["personalise"]) for each in printed["studies"]] == [
        ("exp3eg", True),
        ("ucb", False),
    ]
    for study in printed["studies"]:
        assert [(own["share"], own["means"]) for own in study["segments"]] == [
            (0.25, [0.2, 0.1]),
            (0.75, [0.1, 0.2]),
        ]


def test_plan_prints_json():
    printed = json.loads(run("plan --units-per-day 10 --base-rate .03 --precision .001 --json"))
    assert (printed["feasible"], printed["exploration_decay"]) == (False, None)


def test_manual_shows_what_the_commands_print():
    def without_figures(text):
        # A different numpy may draw different runs, and with them other rare events under the table.
        return re.sub(r"[\d.,]+|─+|\bnone\b", "#", re.sub(r"(?m)^\w+: .*", "", text)).split()

    examples = re.findall(
        r"```console\n\$ armstream (.*?)\n(.*?)```", (ROOT / "docs/planning.md").read_text(), re.S
    )
    assert len(examples) >= 5
    for line, shown in examples:
        fewer_runs = " --runs 20" if line.startswith("simulate") else ""
        assert without_figures(run(line + fewer_runs)) == without_figures(shown)
