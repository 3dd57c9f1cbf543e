"""Reads what segments, covariates and ratios add to a tally, as docs/formats.md lays it out."""

from struct import iter_unpack

from msgspec.structs import replace


def _pieces(packed, count):
    size = len(packed) // count
    return [packed[place * size :][:size] for place in range(count)]


def in_segments(tally):
    """By segment that has units: the tally that those alone would give."""
    detail = tally.detail
    if not (detail and detail.packed_cells):
        return {}
    columns = detail.packed_cells, detail.packed_inverse, detail.packed_tickets
    pieces = zip(detail.segments, *(_pieces(each, len(detail.segments)) for each in columns), strict=True)
    return {
        segment: replace(
            tally,
            packed_cells=cells,
            packed_inverse=inverse,
            tickets=[count for (count,) in iter_unpack("<I", tickets)] or tally.tickets,
        )
        for segment, cells, inverse, tickets in pieces
    }


def extras_of(tally):
    """Each one's name, segment, arm and numbers."""
    for name, packed in tally.detail.extras.items() if tally.detail else ():
        segments = tally.detail.segments
        for segment, own in zip(segments, _pieces(packed, len(segments)), strict=True):
            for arm, numbers in enumerate(_pieces(own, tally.detail.arms)):
                yield name, segment, arm, [number for (number,) in iter_unpack("<d", numbers)]
