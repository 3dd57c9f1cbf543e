"""Each contestant's settings, by part: the least CPU that was found, and live, at a p99 under 20 ms."""

from tools.benchmarks.backlog import PARTITIONS

# The session, as long as Kafka Streams' default, must outlast the freeze while a backlog is loaded.
_ARMSTREAM = {"shards": str(PARTITIONS), "session-timeout": "45"}
ARMSTREAM = dict.fromkeys(["backlog", "live", "production_backlog", "production_live"], _ARMSTREAM)

# State lives for ever, so copying it between survivor spaces is wasted.
_HEAP = "-Xms4g -Xmx8g -XX:MaxTenuringThreshold=0 -XX:+UseTransparentHugePages -XX:+AlwaysPreTouch"
_BACKLOG_JVM = f"{_HEAP} -Xmn2500m -XX:+UseParallelGC"
# A small young generation keeps pauses short. Code that runs once a fetch would take minutes to be compiled.
_LIVE_JVM = f"{_HEAP} -Xmn16m -XX:+UseSerialGC -XX:CompileThresholdScaling=0.1"

_BACKLOG_CLIENTS = {
    "consumer.max.poll.records": "1000",
    "producer.linger.ms": "100",
    "producer.batch.size": str(512 << 10),
    "producer.buffer.memory": str(128 << 20),
}
# A fetch never fills, so the broker answers on a timer, and each answer's output goes in one request.
_LIVE_CLIENTS = {
    "consumer.max.poll.records": "5000",
    "consumer.fetch.min.bytes": str(4 << 20),
    "consumer.fetch.max.wait.ms": "10",
    "producer.linger.ms": "2",
    "producer.batch.size": str(64 << 10),
}

_STREAMS = {"store": "hash", "cache": "false"}
_STREAMS_BACKLOG = _STREAMS | _BACKLOG_CLIENTS | {"jvm": _BACKLOG_JVM}
_STREAMS_LIVE = _STREAMS | _LIVE_CLIENTS | {"jvm": _LIVE_JVM}
KAFKA_STREAMS = {
    "backlog": _STREAMS_BACKLOG,
    "live": _STREAMS_LIVE,
    "production_backlog": _STREAMS_BACKLOG,
    "production_live": _STREAMS_LIVE,
}

_FLINK = {"shuffle": "false", "execution.checkpointing.interval": "15s"}
FLINK = {
    "backlog": _FLINK | _BACKLOG_CLIENTS | {"jvm": _BACKLOG_JVM},
    "live": _FLINK | _LIVE_CLIENTS | {"jvm": _LIVE_JVM},
}

QUIX = {"backlog": {"store": "rocksdb", "compression.type": "none"}}
