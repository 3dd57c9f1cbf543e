"""Errors that are meant for users: the command line prints them without a traceback."""


class ArmstreamError(Exception):
    """Bad usage, bad input or a bad environment. The message names the cause."""


class FormatError(ArmstreamError):
    """Stored data that is damaged, or that a newer release wrote."""


class NewerFormatError(FormatError):
    @classmethod
    def of(cls, found: int, newest: int, what: str = "") -> "NewerFormatError":
        message = f"{what} has format version {found}, and this release reads up to version {newest}"
        return cls(f"{message.lstrip()}; upgrade armstream")


class UnavailableError(ArmstreamError):
    """The work cannot be done now, and a retry may succeed."""
