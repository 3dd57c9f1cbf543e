"""Fixtures for the whole suite."""

import sys
from types import SimpleNamespace

import pytest

from stream_app.cli import main
from stream_app.runtime.memory import tune_for_starting
from tests.support.programs import give_up
from tools.kafka.local import KafkaUnavailable, LocalKafka
from tools.kafka.registry import LocalRegistry

tune_for_starting()


@pytest.fixture(scope="session")
def kafka():
    """A real broker that the whole run shares, so each test names its own topics and groups."""
    try:
        broker = LocalKafka()
    except KafkaUnavailable as error:
        give_up(str(error))
    with broker:
        yield broker


@pytest.fixture(scope="session")
def registry():
    """A real schema registry that the whole run shares, so each test names its own subjects."""
    try:
        server = LocalRegistry()
    except KafkaUnavailable as error:
        give_up(str(error))
    with server:
        yield server


def pytest_collection_modifyitems(items):
    """Those that wait on real programs go first, so that the quick ones fill the gaps at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("kafka", "upgrade", "upkeep"))


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line, in this process: it would take seconds to load the engine for each call."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["armstream", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_.value.code, out=out, err=err)

    return run
