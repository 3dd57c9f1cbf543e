"""What the worker relies on in Faust and aiokafka that they do not promise."""

import ast
import asyncio
import inspect
from importlib.metadata import requires, version

import faust
import pytest
from aiokafka import AIOKafkaClient, AIOKafkaConsumer
from aiokafka.consumer.group_coordinator import GroupCoordinator
from faust.assignor import PartitionAssignor
from faust.tables.recovery import Recovery
from faust.transport.drivers import aiokafka as driver
from mode.threads import ServiceThread

from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import Apply
from stream_app.engine.policy_table import PolicyTable
from stream_app.runtime.kafka import group
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire import connection, login
from tools.support.rig import T0, design


@pytest.mark.parametrize("library", ["faust-streaming", "aiokafka"])
def test_the_pinned_version_is_the_one_that_is_tested(library):
    (pin,) = (each for each in requires("armstream") if each.startswith(library))
    assert pin.endswith(f"=={version(library)}")


@pytest.mark.parametrize(
    "subclass",
    [
        group.FaustApp,
        group._Consumer,
        group._ConsumerThread,
        group._PolicyChangelog,
        group._Assignor,
        connection._Client,
        login._RenewingConnection,
    ],
)
def test_each_method_that_we_replace_is_still_there_and_takes_the_same_arguments(subclass):
    own = {"commit_with_notes", "take_error", "_note_session", "_send_when_renewed", "_renew"}
    replaced = {
        name: each for name, each in vars(subclass).items() if inspect.isfunction(each) and name not in own
    }
    assert replaced
    for name, ours in replaced.items():
        theirs = getattr(subclass.__base__, name)
        assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs), name
        assert inspect.getfullargspec(ours).args == inspect.getfullargspec(theirs).args, name


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (driver.Consumer.__base__, "_thread"),
        (driver.AIOKafkaConsumerThread, "_ensure_consumer"),
        (ServiceThread, "Worker"),
        (faust.App, "_new_transport"),
        (Recovery, "persisted_offset"),
        (AIOKafkaConsumer, "_coordinator"),
        (AIOKafkaConsumer, "commit_offsets"),
        (AIOKafkaConsumer, "check_errors"),
        (GroupCoordinator, "_coordination_task"),
        (driver.AIOKafkaConsumerThread, "_consumer"),
        (PartitionAssignor, "_get_client_metadata"),
        (AIOKafkaClient, "_conns"),
        (login._RenewingConnection.__base__, "_writer"),
        (login._RenewingConnection.__base__, "_sasl_mechanism"),
    ],
)
def test_the_library_still_uses_the_name(owner, attribute):
    used = ast.walk(ast.parse(inspect.getsource(owner)))
    assert attribute in {node.attr for node in used if isinstance(node, ast.Attribute)}


def test_the_faust_table_is_the_store_of_the_policy_rows():
    async def follow():
        member = group.Group(KafkaSettings(("127.0.0.1:1",)), 10, None)  # it is never started
        rows = Learn(PolicyTable()).apply(0, Apply(T0, [design()])).rows
        table = PolicyTable(rows, member.policy_rows)
        return table, member._app.tables["policies"]

    table, faust_table = asyncio.run(follow())
    assert faust_table.is_global
    assert faust_table["shop"] is table.experiments["shop"]
    assert faust_table["policy/shop"].active == ["control", "green"]
