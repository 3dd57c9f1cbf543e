"""The hash that places a unit in a layer. The engine compiles it, and the client runs it as it is."""

from typing import Any

# An epoch's propensities are whole numbers of tickets, so a draw is exact on any machine.
TICKETS = 10**9
_ALL_BITS = 2**64 - 1


def scrambled(bits: Any) -> Any:
    """SplitMix64's finaliser, of Python's integer or a compiled loop's uint64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 & _ALL_BITS
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB & _ALL_BITS
    return bits ^ (bits >> 31)
