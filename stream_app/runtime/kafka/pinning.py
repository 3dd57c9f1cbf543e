"""A deployment's renamed topics, which every checkpoint of the policy table carries in a header.

Workers that read different inputs would each close windows without the other's outcomes. A header outlasts
compaction with its row, and needs no other topic, right or format.
"""

import msgspec

from stream_app.errors import ArmstreamError, FormatError
from stream_app.runtime.kafka.settings import KafkaSettings, Topics
from stream_app.runtime.kafka.wire.records import Headers

HEADER = "armstream.topics"
NAMED_BY_USERS = ("exposures", "outcomes", "decisions", "dead_letters")


def pin(settings: KafkaSettings) -> Headers:
    usual = Topics.named(settings.group)
    names = {role: getattr(settings.topics, role) for role in NAMED_BY_USERS}
    renamed = {role: name for role, name in names.items() if name != getattr(usual, role)}
    return [(HEADER, msgspec.json.encode(renamed))]


def pinned_topics(settings: KafkaSettings, headers: Headers) -> Topics:
    """An older release's checkpoint has none, and then the settings' hold."""
    if not (found := dict(headers).get(HEADER)):
        return settings.topics
    try:
        return Topics.named(settings.group, **msgspec.json.decode(found, type=dict[str, str]))
    except msgspec.DecodeError as error:
        raise FormatError(f"header {HEADER} of the policy table is damaged: {error}") from None


def check_pin(settings: KafkaSettings, headers: Headers) -> None:
    pinned = pinned_topics(settings, headers)
    differences = [
        f"--{role.replace('_', '-')}-topic {getattr(pinned, role)}, not {getattr(settings.topics, role)}"
        for role in NAMED_BY_USERS
        if getattr(pinned, role) != getattr(settings.topics, role)
    ]
    if differences:
        raise ArmstreamError(
            f"this deployment has {' and '.join(differences)}; give the same, "
            "or to move it, stop every worker and start one with --change-topics"
        )
