"""All that a deployment has stored, read with none of its own code."""

from contextlib import closing

from kafka import KafkaConsumer, TopicPartition


def stored_bytes(target):
    """By file, or by topic."""
    if target[0] == "--data-dir":
        return {path.name: path.read_bytes() for path in target[1].iterdir()}
    with closing(KafkaConsumer(bootstrap_servers=target[1], auto_offset_reset="earliest")) as consumer:
        found = {topic: b"" for topic in consumer.topics() if topic.startswith(f"{target[3]}.")}
        partitions = [TopicPartition(t, n) for t in found for n in consumer.partitions_for_topic(t)]
        consumer.assign(partitions)
        ends = consumer.end_offsets(partitions)
        while any(consumer.position(each) < end for each, end in ends.items()):
            for partition, records in consumer.poll(200).items():
                found[partition.topic] += b"".join((r.key or b"") + (r.value or b"") for r in records)
    return found


def places_of(text, target):
    return sorted(name for name, data in stored_bytes(target).items() if text.encode() in data)
