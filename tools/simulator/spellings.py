"""The oracle's rules for UUIDs, as the documents give them."""

from string import hexdigits

DASHED_GROUPS = [8, 4, 4, 4, 12]


def uuid_in(unit):
    """In small letters and with nothing around it, or None if the id is no UUID."""
    small = unit.lower()
    bare = small[1:-1] if small[:1] + small[-1:] == "{}" else small.removeprefix("urn:uuid:")
    groups = [len(group) for group in bare.split("-")]
    has_its_shape = groups == DASHED_GROUPS or (groups == [32] and bare == small)
    return bare if has_its_shape and set(bare) <= {*hexdigits, "-"} else None


def folded(unit):
    return uuid_in(unit) or unit


def copies(unit):
    """The units that get its outcomes, while an experiment of the first rules has not ended."""
    small = uuid_in(unit)
    return list(dict.fromkeys([small, small.upper(), unit])) if small else [unit]
