"""The part of a deployment that a filtered export holds."""

import msgspec

from stream_app.model import wording

# In the tables, between the name and the number of a run that is set aside. No name holds it.
BEFORE_RUN = "/"


class Selection(msgspec.Struct, frozen=True):
    """With no `experiments`, all of them. The times are from `from_ms` up to, and without, `to_ms`."""

    experiments: tuple[str, ...] = ()
    from_ms: int | None = None
    to_ms: int | None = None

    @property
    def has_dates(self) -> bool:
        return self.from_ms is not None or self.to_ms is not None

    def __bool__(self) -> bool:
        return bool(self.experiments) or self.has_dates

    def has(self, experiment: str) -> bool:
        return not self.experiments or experiment.partition(BEFORE_RUN)[0] in self.experiments

    def __str__(self) -> str:
        parts = [wording.names(list(map(repr, self.experiments)) or ["every experiment"])]
        for word, at_ms in (("from", self.from_ms), ("before", self.to_ms)):
            parts += [] if at_ms is None else [f"{word} {wording.date_and_time(at_ms)}"]
        return ", ".join(parts)
