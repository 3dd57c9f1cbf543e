import shutil
import sys
from types import SimpleNamespace

import pytest

from stream_app.audit.export import export
from stream_app.cli import main
from tests.audit.forgery import Copy
from tools.support.shop import folder_logs, run_shop


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A data folder, its archive and its books. Tests only read them."""
    root = tmp_path_factory.mktemp("shop")
    books = run_shop(root / "data")
    with folder_logs(root / "data") as logs:
        report = export(logs, root / "archive")
    assert report.ok, report.difference
    return SimpleNamespace(folder=root / "data", archive=root / "archive", books=books, report=report)


@pytest.fixture
def logs(shop):
    with folder_logs(shop.folder) as stored:
        return Copy.of(stored)


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop.folder, tmp_path / "data")


@pytest.fixture
def archive(shop, tmp_path):
    return shutil.copytree(shop.archive, tmp_path / "archive")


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
