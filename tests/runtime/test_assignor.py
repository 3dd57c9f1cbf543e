"""Two members share out topics whose sizes change between rebalances."""

import asyncio
import itertools
from types import SimpleNamespace

from stream_app.runtime.kafka.group import Group
from stream_app.runtime.kafka.settings import KafkaSettings, Topics

TOPICS = Topics.named()
FIXED = {TOPICS.shards: 4, TOPICS.tallies: 1, TOPICS.policies: 1}


def rebalance(members, sizes):
    cluster = SimpleNamespace(partitions_for_topic=lambda topic: set(range(sizes[topic])))
    shares = members["a"].assign(cluster, {name: each.metadata(set(sizes)) for name, each in members.items()})
    for name, each in members.items():
        each.on_assignment(shares[name])
    return [(tp.topic, tp.partition) for each in members.values() for tp in each.assigned_actives()]


def test_every_partition_has_one_owner_whatever_size_an_input_comes_back_with():
    async def run():
        # They are never started.
        members = {name: Group(KafkaSettings(("127.0.0.1:1",)), 10, None)._app.assignor for name in "ab"}
        for exposures, outcomes in itertools.product([8, 4, 1, 3, 4, 0], repeat=2):
            sizes = FIXED | {TOPICS.exposures: exposures, TOPICS.outcomes: outcomes}
            everything = [(topic, number) for topic, size in sizes.items() for number in range(size)]
            assert sorted(rebalance(members, sizes)) == sorted(
                [*everything, (TOPICS.policies, 0)]
            )  # both have it

    asyncio.run(run())
