"""`explain` and the tables after a restore, where held outcomes are from before the log's first record."""

from msgspec.structs import replace

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from tests.audit.archived import rows_of
from tests.upkeep.backups import back_up_folder, restore_folder, running
from tools.support.shop import folder_logs, run_shop


def test_an_open_unit_has_the_story_that_it_had_without_its_decisions_and_ids(tmp_path):
    books = run_shop(tmp_path / "shop")
    buyer = list(books)[-1][0]
    with folder_logs(tmp_path / "shop") as logs:
        before = explain(logs, "checkout", buyer)
    back_up_folder(tmp_path / "shop", tmp_path / "backup")
    with running(restore_folder(tmp_path / "backup", tmp_path / "new")) as pipeline:
        story = explain(FolderLogs(pipeline.store), "checkout", buyer)
        assert export(FolderLogs(pipeline.store), tmp_path / "archive").ok
    assert (story.draw, story.rewards) == (replace(before.draw, decision=None), before.rewards)
    assert (story.window.state, story.window.start_ts) == ("open", before.window.start_ts)
    own = [replace(each, place=None, id=None) for each in before.outcomes if each.fate != "other_metric"]
    assert story.outcomes == own != []
    assert {(row["unit"], row["fate"]) for row in rows_of(tmp_path / "archive", "outcomes")} == {
        (None, "counted"),
        (None, "repeated_id"),
    }
