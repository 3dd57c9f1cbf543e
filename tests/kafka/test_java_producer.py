"""Kafka's own Java producer: every codec, its partitioner, the registry's framing and transactions."""

import subprocess
from collections import Counter

from stream_app.client.kafka import DecisionReader
from tests.support.programs import require
from tools.kafka.local import classpath
from tools.support.workers import Worker, eventually, new_prefix

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
UNITS = 200
CONFIG = """
[experiments.checkout]
arms = ["control", "green"]
metrics = [{ name = "revenue", kind = "sum", range = [0, 100] }]
window = "100ms"
grace = "3s"
"""
PROGRAM = r"""
import java.util.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.StringSerializer;

public class Send {
    public static void main(String[] arguments) {
        String prefix = arguments[1];
        int units = Integer.parseInt(arguments[2]);
        var text = new StringSerializer();
        for (String codec : arguments[3].split(",")) {
            Map<String, Object> settings = Map.of(
                "bootstrap.servers", arguments[0], "compression.type", codec,
                "transactional.id", prefix + codec);
            try (var producer = new KafkaProducer<>(settings, text, text)) {
                producer.initTransactions();
                for (String fate : List.of("aborted", "committed")) {
                    producer.beginTransaction();
                    for (int n = 0; n < units; n++) {
                        String unit = codec + "-" + fate + "-\u00e9" + n;
                        String key = n % 2 == 0 ? null : "key" + n;
                        String start = (n % 3 == 0 ? "\0\0\0\0\7" : "")
                            + "{\"ts\":\"2026-01-01T00:00:00Z\",\"unit\":\"" + unit + "\",";
                        producer.send(new ProducerRecord<>(
                            prefix + ".exposures", key, start + "\"experiment\":\"checkout\"}"));
                        producer.send(new ProducerRecord<>(
                            prefix + ".outcomes", key, start + "\"metric\":\"revenue\",\"value\":0.25}"));
                    }
                    producer.flush();
                    if (fate.equals("aborted")) producer.abortTransaction();
                    else producer.commitTransaction();
                }
            }
        }
    }
}
"""


def test_committed_events_count_once_and_aborted_ones_never(kafka, tmp_path):
    require("javac", "install a JDK, such as default-jdk-headless")
    prefix = new_prefix()
    (tmp_path / "experiments.toml").write_text(CONFIG)
    (tmp_path / "Send.java").write_text(PROGRAM)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    with Worker(*target, "--shards", 3, "--config", tmp_path / "experiments.toml") as worker:
        java = ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath(), tmp_path / "Send.java"]
        subprocess.run([*java, kafka.address, prefix, str(UNITS), ",".join(CODECS)], check=True, timeout=180)
        status = worker.wait_status("checkout", closed=UNITS * len(CODECS))
    decisions = []
    with DecisionReader(kafka.address, topic_prefix=prefix) as reader:
        eventually(lambda: decisions.extend(reader.poll()) or len(decisions) >= status["units"])
    expected = [f"{codec}-committed-é{n}" for codec in CODECS for n in range(UNITS)]
    assert sorted(decision.unit for decision in decisions) == sorted(expected)
    shown = Counter(decision.arm for decision in decisions)
    assert {arm["arm"]: arm["totals"]["revenue"] * 4 for arm in status["arms"]} == shown
