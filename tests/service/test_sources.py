"""POST /v1/sources/NAME, on both runtimes."""

import uuid

from tools.kafka import segment


def visit(user):
    return [
        {"event": "seen", "user": user},
        {"event": "paid", "user": user, "total": 5},
        {"event": "scrolled"},
    ]


def reason(worker, user):
    return worker.request("/v1/assign", {"experiment": "mapped", "unit": user})[1]["reason"]


def test_a_record_or_an_array_is_mapped_and_counted(worker):
    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    answer = {"accepted": 3, "skipped": 1, "exposures": 1, "outcomes": 1}
    assert worker.request("/v1/sources/web", visit(first)) == (202, answer)
    assert worker.request("/v1/sources/web", visit(second)[0]) == (
        202,
        answer | {"accepted": 1, "skipped": 0, "outcomes": 0},
    )
    assert worker.request("/v1/sources/web", []) == (202, dict.fromkeys(answer, 0))
    assert reason(worker, first) == reason(worker, second) == "sticky"
    assert 'armstream_source_records_total{fate="skipped",source="web"}' in worker.request("/metrics")[1]


def test_a_request_with_a_bad_record_is_refused_whole_by_its_rule_and_path(worker):
    user = uuid.uuid4().hex
    code, refusal = worker.request("/v1/sources/web", [*visit(user), {"event": "paid", "user": user}])
    assert (code, refusal["index"], refusal["field"]) == (400, 3, "total")
    assert refusal["cause"] == "this field is missing (outcomes rule 1 of source 'web')"
    assert reason(worker, user) == "new"
    assert 'records_total{fate="refused",source="web"} 4.0' in worker.request("/metrics")[1]


def test_what_is_no_record_and_what_is_no_source_are_named(worker):
    assert [worker.request("/v1/sources/web", body)[0] for body in (b"", b"{", b"[1]", b'"text"')] == [
        400
    ] * 4
    assert worker.request("/v1/sources/wbe", {}) == (
        404,
        {"error": "there is no source 'wbe'; did you mean 'web'?"},
    )


def test_an_embedded_worker_runs_an_experiment_from_segments_calls(tmp_path):
    segment.run(None, 100_000, tmp_path, grace_s=3)
