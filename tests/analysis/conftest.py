import pyarrow as pa
import pyarrow.parquet
import pytest

from stream_app.analysis import analyze


@pytest.fixture
def read(tmp_path):
    """Analyses text or bytes as a file, by default with the columns `arm` and `reward`."""

    def read(content, name="log.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return analyze(path, **{"arm": "arm", "reward": "reward", **options})

    return read


@pytest.fixture
def study(tmp_path):
    """Analyses arrays. Each column is passed as the option of the same name."""

    def study(columns, **options):
        path = tmp_path / "log.parquet"
        pyarrow.parquet.write_table(pa.table(columns), path)
        return analyze(path, **{name: name for name in columns}, **options)

    return study
