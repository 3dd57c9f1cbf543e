"""The hashes of docs/formats.md in plain Python, for checks that share no code with the engine."""

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

TICKETS, BITS = 10**9, 2**64


def point(text, unit):
    bits = xxh3_128_intdigest(unit.encode()) % BITS ^ xxh3_64_intdigest(text.encode())
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> shift) * factor % BITS
    return bits % TICKETS


def ticket(experiment, unit, run=0):
    if run:
        return point(f"run/{run}/{experiment}", unit)
    return xxh3_64_intdigest(unit.encode(), seed=xxh3_64_intdigest(experiment.encode())) % TICKETS


def left_out_by(experiment, unit, traffic, layer=None, ends=(0, 1)):
    """The name of the setting, if any."""
    if point(f"traffic/{experiment}", unit) >= round(traffic * TICKETS):
        return "traffic"
    low, high = (round(end * TICKETS) for end in ends)
    return None if low <= point(f"layer/{layer}", unit) < high else "layer"
