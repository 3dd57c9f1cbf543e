"""What an archive holds, read with none of the audit's code."""

import cramjam
import pyarrow.parquet as pq


def rows_of(archive, table):
    return pq.read_table(archive / f"{table}.parquet").to_pylist()


def files_with(text, archive):
    """Every byte is searched: as stored, out of Parquet's pages, and out of records' own compression."""
    files = (path for path in archive.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(archive)) for path in files if text.encode() in _all_bytes(path))


def _all_bytes(path):
    pieces = [path.read_bytes()]
    if path.suffix == ".parquet":
        for column in pq.read_table(path, read_dictionary=pq.read_schema(path).names).columns:
            for chunk in column.chunks:
                # A coded column's page may hold values that no row uses.
                for cell in getattr(chunk, "dictionary", chunk).to_pylist():
                    pieces += [cell, _inflated(cell)] if isinstance(cell, bytes) else [str(cell).encode()]
    return b"\0".join(pieces)


def _inflated(record):
    if record[:4] == b"AS\1\1":
        return bytes(cramjam.snappy.decompress_raw(record[12:]))
    if record[:3] == b"AS\2" and record[13]:
        return bytes(cramjam.snappy.decompress_raw(record[18 : 18 + int.from_bytes(record[14:18])]))
    return b""
