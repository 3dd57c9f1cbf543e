import pytest

from tools.support.workers import new_prefix


@pytest.fixture(params=["embedded", "kafka"])
def target(request, tmp_path):
    """The flags that name a new deployment."""
    if request.param == "embedded":
        return ["--data-dir", tmp_path / "data"]
    return ["--broker", request.getfixturevalue("kafka").address, "--topic-prefix", new_prefix()]
