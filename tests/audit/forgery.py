"""Logs in memory that a test can change, and archives rewritten as a careful forger would."""

import hashlib
import json
import struct
from collections import defaultdict

import numpy as np

from stream_app.audit import archive
from stream_app.audit.logs import Entry, Extent, Logs, entries_of_parts
from stream_app.engine.log.records import read_shard_record, read_tally_record
from stream_app.engine.log.rows import pack_row, read_row
from stream_app.upkeep.saving import make_savepoint


class Copy(Logs):
    def __init__(self, entries, acknowledged, atomic, savepoint=None):
        """With a savepoint, `entries` still start at position 0."""
        self.entries, self.acknowledged, self.atomic = entries, acknowledged, atomic
        self.savepoint = savepoint

    @classmethod
    def of(cls, logs):
        entries = {each: list(logs.read(*each)) for each in archive.logs_in(logs.extent)}
        return cls(entries, list(logs.extent.acknowledged), logs.extent.atomic)

    @property
    def extent(self):
        ends = [len(self.entries["shard", shard]) for shard in range(len(self.acknowledged))]
        acknowledged = list(map(min, ends, self.acknowledged))
        return Extent(len(self.entries["tally", 0]), ends, acknowledged, self.atomic, self.savepoint)

    def read(self, log, shard=0):
        start = 0
        if self.savepoint and log in ("tally", "shard", "decisions"):
            start = 1 + (self.savepoint.position if log == "tally" else self.savepoint.barriers[shard])
        if log == "decisions":
            kept = (entry for entry in self.entries[log, shard] if not 0 <= entry.position < start)
            return iter(sorted(kept, key=lambda entry: entry.position))
        return (
            Entry(n, each.data, each.label) for n, each in enumerate(self.entries[log, shard][start:], start)
        )

    def cut(self, position):
        """The same logs, from a savepoint at this `Save`."""
        parts = defaultdict(dict)
        savepoint = make_savepoint(self, position, lambda shard, more: parts[shard].update(more))
        saved = {("savepoint", shard): list(entries_of_parts(own)) for shard, own in parts.items()}
        return Copy(self.entries | saved, self.acknowledged, self.atomic, savepoint)

    def unvouched(self):
        """As on Kafka, before any worker has committed."""
        self.acknowledged, self.atomic = [0] * len(self.acknowledged), False
        return self

    def record(self, log, index, shard=0):
        entry = self.entries[log, shard][index]
        if log == "policies":
            return read_row(entry.label, entry.data)
        return (
            read_shard_record(entry.data, shard, index)
            if log == "shard"
            else read_tally_record(entry.data, index)
        )

    def indices(self, log, kind, shard=0):
        count = len(self.entries[log, shard])
        return [index for index in range(count) if type(self.record(log, index, shard)) is kind]

    def alter(self, log, kind, nth, change, shard=0):
        """Change the nth record of a kind, give it a good checksum, and return its index."""
        index = self.indices(log, kind, shard)[nth]
        record = self.record(log, index, shard)
        change(record)
        self.entries[log, shard][index].data = pack_row(record)
        return index

    def digest(self):
        """As docs/audit.md specifies it."""
        logs = [self.entries["tally", 0], *(self.entries["shard", n] for n in range(self.extent.shards))]
        hashes = list(map(hash_of, logs))
        return f"v1-{'.'.join(str(len(log)) for log in logs)}-{hashlib.sha256(b''.join(hashes)).hexdigest()}"

    def overwrite(self, folder):
        """Put these logs into an archive, with its lengths, digest and checksums to match."""
        for log, shard in self.entries:
            archive.write_log(folder / archive.log_file(log, shard), self.read(log, shard))
        manifest, extent = json.loads((folder / "manifest.json").read_text()), self.extent
        manifest["digest"] = self.digest()
        manifest["cut"] |= {name: getattr(extent, name) for name in Extent.__struct_fields__}
        (folder / "manifest.json").write_text(json.dumps(manifest))
        recompute_checksums(folder)


def hash_of(log):
    text = marked = b""
    for head in map(head_of, log):
        text, marked = text + struct.pack(">Q", len(head)) + head, b""
        if head[11] in (18, 19):
            text = marked = hashlib.sha256(text).digest()
    return marked or hashlib.sha256(text).digest()


def head_of(entry):
    return entry.data[: 18 + int.from_bytes(entry.data[14:18])]


def recompute_checksums(folder):
    names = [line.split()[1] for line in (folder / "SHA256SUMS").read_text().splitlines()]
    lines = [f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n" for name in names]
    (folder / "SHA256SUMS").write_text("".join(lines))


def adding(field, amount, row=0):
    def change(block):
        rows = block.rows.copy()
        rows[field][row] += np.array(amount, rows[field].dtype)
        block.packed_rows = rows.tobytes()

    return change
