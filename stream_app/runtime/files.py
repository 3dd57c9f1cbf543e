"""Gives a finished file its name."""

import os
from pathlib import Path


def give_name(finished: Path, name: Path) -> None:
    """Durably, and never in place of another file: that is a FileExistsError."""
    _sync(finished)
    try:
        os.link(finished, name)
    except OSError:
        if os.path.lexists(name):
            raise FileExistsError(name) from None
        finished.rename(name)  # some file systems have no links
    finished.unlink(missing_ok=True)
    _sync(name.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
