"""A Faust app of your own, with armstream's policy table as one of its tables.

ARMSTREAM_BROKER=localhost:9092 python examples/policy_reader.py worker --without-web
"""

import json
import os

import faust

app = faust.App(
    "policy-reader", broker=f"kafka://{os.environ['ARMSTREAM_BROKER']}", topic_disable_leader=True
)
raw = {"key_type": bytes, "value_type": bytes}
topic = os.environ.get("ARMSTREAM_TOPIC_PREFIX", "armstream") + ".policies"
changelog = app.topic(topic, key_serializer="raw", value_serializer="raw", acks=False, **raw)
# With a buffer of one row, Faust keeps following the changelog once it has read it.
policies = app.Table("policies", changelog_topic=changelog, partitions=1, recovery_buffer_size=1, **raw)


@app.timer(1.0)
async def show():
    for policy in (json.loads(row) for key, row in policies.items() if key.startswith(b"policy/")):
        print(json.dumps({name: policy[name] for name in ("experiment", "propensities", "active")}))


if __name__ == "__main__":
    app.main()
