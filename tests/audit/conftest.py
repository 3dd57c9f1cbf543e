import shutil
from types import SimpleNamespace

import pytest

from stream_app.audit.export import export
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
