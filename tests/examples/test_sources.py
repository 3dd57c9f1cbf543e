"""The example sources, and `armstream sources try`."""

import json

import pytest

from tools.kafka.local import REPO
from tools.support.workers import Worker, armstream

EXAMPLES = REPO / "examples/sources"
SEGMENT = EXAMPLES / "segment.toml"
LINES = (EXAMPLES / "segment.jsonl").read_text().splitlines()


def tried(sample, file=SEGMENT, *options):
    result = armstream("sources", "try", file, "-", "--json", *options, input=sample)
    return result.returncode, json.loads(result.stdout) if result.stdout else result.stderr


@pytest.mark.parametrize("name", ["segment", "snowplow", "posthog", "shadow"])
def test_an_example_counts_its_samples_order(name, tmp_path):
    config, records = EXAMPLES / f"{name}.toml", (EXAMPLES / f"{name}.jsonl").read_text().splitlines()
    code, preview = tried("\n".join(records), config)
    assert (code, preview["warnings"]) == (0, [])
    assert [record["fate"] for record in preview["records"]] == ["skipped", "matched", "skipped", "matched"]
    with Worker("--data-dir", tmp_path, "--config", config) as worker:
        assert {worker.request(f"/v1/sources/{name}", record.encode())[0] for record in records} == {202}
    story = json.loads(armstream("explain", "checkout", "a-1", "--json", "--data-dir", tmp_path).stdout)
    assert {each["metric"]: each["value"] for each in story["rewards"]} == {"purchase": 1, "revenue": 27.5}


def test_the_guide_shows_what_the_command_prints():
    printed = armstream("sources", "try", SEGMENT, EXAMPLES / "segment.jsonl").stdout
    assert f"```text\n{printed}```" in (REPO / "docs/sources.md").read_text("utf-8")


@pytest.mark.parametrize(
    "sample",
    [
        "\ufeff" + "\r\n\r\n".join(LINES),
        json.dumps(list(map(json.loads, LINES)), indent=2),
        "\n".join(json.dumps(json.loads(line), indent=2) for line in LINES),
    ],
    ids=["from Windows", "an array", "as jq prints it"],
)
def test_a_sample_in_another_form_gives_the_same_events(sample):
    def events(preview):
        return [(record["fate"], record["exposures"], record["outcomes"]) for record in preview["records"]]

    assert events(tried(sample)[1]) == events(tried("\n".join(LINES))[1])


def test_a_refused_record_a_silent_rule_and_an_unknown_metric_are_shown(tmp_path):
    file = tmp_path / "sources.toml"
    file.write_text(SEGMENT.read_text().replace('metric = "purchase"', 'metric = "Purchase"'))
    code, preview = tried("\n\n" + LINES[3].replace("total", "sum") + "\n" + LINES[1], file)
    assert (code, preview["records"][0]["line"]) == (1, 3)
    assert (
        preview["records"][0]["error"]
        == "properties.total: this field is missing (outcomes rule 2 of source 'segment')"
    )
    assert preview["warnings"][0] == "outcomes rule 1 gave no event from this sample"
    assert (
        preview["warnings"][-1]
        == "source 'segment': no experiment of this file has the metric 'Purchase'; did you mean 'purchase'?"
    )


def test_one_of_several_sources_has_to_be_named(tmp_path):
    file = tmp_path / "sources.toml"
    file.write_text(
        SEGMENT.read_text() + '[[sources.all.outcomes]]\nunit = "anonymousId"\nmetric = "purchase"'
    )
    assert "has the sources segment, all; name one with --source" in tried(LINES[0], file)[1]
    assert tried(LINES[0], file, "--source", "all")[1]["records"][0]["fate"] == "matched"


def test_a_value_that_nearly_matches_is_named():
    _, preview = tried(LINES[3].replace("Order Completed", "order_completed "))
    assert preview["records"][0]["fate"] == "skipped"
    assert (
        "event is 'order_completed ' in the sample, which does not match 'Order Completed'"
        in preview["warnings"]
    )


def test_applying_a_source_that_brings_its_own_arms_warns(tmp_path):
    file = tmp_path / "sources.toml"
    file.write_text(
        SEGMENT.read_text().replace('experiment_name = "checkout"', 'experiment = "test"\narm = "variation"')
    )
    applied = armstream("experiment", "apply", file, "--data-dir", tmp_path / "data")
    assert (applied.returncode, "exposures with an arm are refused" in applied.stderr) == (0, True)
    assert json.loads(armstream("sources", "list", "--json", "--data-dir", tmp_path / "data").stdout) == [
        {"source": "segment", "topic": "analytics.track", "exposures": 1, "outcomes": 2}
    ]
    (receipt,) = json.loads(
        armstream("experiment", "history", "--json", "--data-dir", tmp_path / "data").stdout
    )
    assert (receipt["by"], receipt["command"], receipt["refusal"]) == (
        "command line",
        "apply checkout, source segment",
        None,
    )
