import re

import pytest

from stream_app.cli.experiment import read_definitions
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.definitions import Definitions, parse_definitions
from tools.support.rig import design

FILE = """
[experiments.checkout]
arms = ["control", "green", "blue"]
metrics = [
  { name = "purchase" },
  { name = "revenue", kind = "sum", range = [0, 500] },
  { name = "refund", better = "lower" },
]
window = "1h"
"""


def test_defaults():
    metrics = Metric("purchase"), Metric("revenue", "sum", (0, 500)), Metric("refund", better="lower")
    assert parse_definitions(FILE).experiments == [
        ExperimentConfig(
            *("checkout", ("control", "green", "blue"), metrics, 3_600_000, 60_000, "exp3eg", 0.25, 0.95),
            skew_ms=10_000,
            cycle_ms=7 * 86_400_000,
            tolerance=0.02,
            rules=2,
        )
    ]


@pytest.mark.parametrize(
    ("settings", "cycle_ms"),
    [
        ('window = "10m"', 604_800_000),
        ('window = "599s"', 0),
        ('window = "1h"\ncycle = "None"', 0),
        ('window = "1s"\ncycle = "1d"', 86_400_000),
    ],
)
def test_the_cycle_is_a_week_unless_the_window_is_short_or_it_is_given(settings, cycle_ms):
    assert parse_definitions(FILE.replace('window = "1h"', settings)).experiments[0].cycle_ms == cycle_ms


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('window = "1h"', 'window = "1h"\ncycle = "weekly"', "cycle is 'weekly'.*or \"none\""),
        ('window = "1h"', 'window = "1h"\ntolerance = 2', "tolerance, a share.* from 0 to 1"),
        ('window = "1h"', 'window = "1h"\nskew = "2h"', "skew"),
        ('better = "lower"', "guardrail = -0.1", "metric 'refund': guardrail"),
        ('better = "lower"', "window = 5", "metric 'refund': window is 5"),
        ('better = "lower"', "gaurdrail = 0.1", "did you mean 'guardrail'"),
    ],
)
def test_a_bad_rule_is_refused_by_name(old, new, cause):
    with pytest.raises(ArmstreamError, match=cause):
        parse_definitions(FILE.replace(old, new))


@pytest.mark.parametrize(
    ("text", "ms"),
    [
        ("1ms", 1),
        ("90s", 90_000),
        ("1m", 60_000),
        ("1h30m", 5_400_000),
        ("1.5 H", 5_400_000),
        ("366d", 31_622_400_000),
    ],
)
def test_durations(text, ms):
    assert design(window=text).window_ms == ms


def sum_of(bounds):
    return {"metrics": [{"name": "m", "kind": "sum", "range": bounds}]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"windwo": "1h"}, "unknown key 'windwo'; did you mean 'window'?"),
        ({"metrics": [{"name": "m", "kynd": "sum"}]}, "did you mean 'kind'?"),
        ({"policy": "tompson"}, "did you mean 'thompson'?"),
        ({"policy": "exp3e-paper", "arms": ["a", "b", "c"]}, "needs 2 arms, not 3"),
        ({"arms": ["a"]}, "the number of arms is 1; it must be from 2 to 100"),
        ({"arms": list(map(str, range(101)))}, "the number of arms is 101"),
        ({"arms": ["a", "a"]}, "an arm is named twice: 'a'"),
        ({"arms": ["a", ""]}, "an arm is ''"),
        ({"arms": ["a", "b\n"]}, "an arm is 'b\\n'"),
        ({"arms": ["a", 2]}, "arms[1]"),
        ({"metrics": []}, "the number of metrics is 0"),
        ({"metrics": [{"name": str(n)} for n in range(21)]}, "the number of metrics is 21"),
        ({"metrics": [{"name": "m"}] * 2}, "a metric is named twice"),
        ({"metrics": [{"name": "m", "kind": "sum"}]}, "go together"),
        ({"metrics": [{"name": "m", "range": [0, 5]}]}, "go together"),
        ({"metrics": [{"name": "m", "better": "less"}]}, "'less'"),
        *((sum_of(bounds), "it must run upwards, hold 0") for bounds in ([1, 5], [0, 0], [5, 0], [0, 1e16])),
        (sum_of([0, float("nan")]), "range is [0, nan]"),
        *(({"window": text}, f"window is {text!r}") for text in (60, "60", "1M", "1w", "-1h", "1,5h", "")),
        ({"window": "0s"}, "window, in ms, is 0"),
        ({"window": "367d"}, "window, in ms, is 31708800000"),
        ({"grace": "31d"}, "grace, in ms, is 2678400000"),
        ({"confidence": 95}, "confidence is 95"),
        ({"confidence": 0.05}, "confidence is 0.05"),
        ({"exploration_decay": float("nan")}, "exploration_decay is nan"),
        ({"planned_units": 0}, "planned_units is 0"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ArmstreamError, match=f"^experiment 'shop': .*{re.escape(message)}"):
        design(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no [experiments.NAME] table"),
        (FILE.replace("experiments", "experiment"), "did you mean 'experiments'?"),
        (FILE.replace('window = "1h"', ""), "missing required field `window`"),
        (FILE.replace('"1h"', "1h"), "line 9"),
        (FILE.replace("checkout", '"a/b"'), "cannot hold '/'"),
        (FILE.replace("window ", "window\xa0"), """'window\\xa0= "1h"'"""),
        (FILE * 2, "not valid TOML"),
    ],
)
def test_a_bad_file_is_explained(text, message):
    with pytest.raises(ArmstreamError, match=re.escape(message)):
        parse_definitions(text)


def test_a_file_saved_on_windows(tmp_path):
    path, text = tmp_path / "experiments.toml", FILE.replace("green", "grün")
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert read_definitions(path) == parse_definitions(text)
    path.write_text(text, "utf-16")
    with pytest.raises(ArmstreamError, match="save it as UTF-8"):
        read_definitions(path)


@pytest.mark.parametrize(("guardrail", "cautions"), [(25, ["for 25%, write 0.25"]), (2, [])])
def test_a_guardrail_that_looks_like_a_percentage_gets_a_caution(guardrail, cautions):
    defined = parse_definitions(FILE.replace('"lower"', f'"lower", guardrail = {guardrail}'))
    assert [caution.split("; ")[1] for caution in defined.cautions()] == cautions


@pytest.mark.parametrize(("other", "cautions"), [("Cart_page ", 1), ("cart-page", 0), ("home-page", 0)])
def test_layers_that_differ_only_in_spelling_are_cautioned_against(other, cautions):
    halves = {"a": ("cart-page", [0, 0.5]), "b": (other, [0.5, 1])}
    configs = [design(name, layer={"name": layer, "range": ends}) for name, (layer, ends) in halves.items()]
    assert sum("are two layers" in each for each in Definitions(configs, []).cautions()) == cautions


@pytest.mark.parametrize("payload", [float("nan"), {"limits": [1, float("inf")]}])
def test_a_payload_that_json_would_make_null_is_refused(payload):
    with pytest.raises(ArmstreamError, match="the payload of 'green' is not JSON"):
        design(payloads={"green": payload})
