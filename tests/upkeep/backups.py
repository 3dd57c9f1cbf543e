"""Backups and restores of data folders, within the test's process."""

from contextlib import closing, contextmanager

from stream_app.audit.folder import FolderLogs
from stream_app.audit.replay import replay
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.destination import FolderDestination
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.upkeep.backing_up import back_up
from stream_app.upkeep.backup_file import reading
from stream_app.upkeep.restoring import restore
from tools.support.shop import START_MS

DAY_MS = 86_400_000


def back_up_folder(folder, out, **options):
    with EmbeddedDeployment(Store(folder)) as deployment:
        return back_up(deployment, out, **options)


def restore_folder(path, folder, now_ms=START_MS + DAY_MS, **options):
    with reading(path) as backup, closing(FolderDestination(folder)) as destination:
        restore(backup, destination, now_ms, **options)
    return folder


@contextmanager
def running(folder):
    """The stages on a folder, which must replay without a difference afterwards."""
    with closing(Store(folder)) as store:
        yield Pipeline(store)
        difference = replay(FolderLogs(store)).difference
        assert difference is None, difference
