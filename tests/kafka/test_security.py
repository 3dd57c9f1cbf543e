"""Workers and commands that are given only a secured listener, and only the ACLs that the docs list.

The broker also has the rules of a managed service for new topics.
"""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from kafka import KafkaAdminClient
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ACLResourcePatternType, ResourcePattern
from kafka.admin import ResourceType as Resource
from typer.testing import CliRunner

from stream_app.cli import app
from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings, Topics
from stream_app.runtime.kafka.topics import create_missing_topics
from tests.support.programs import give_up
from tests.support.token_server import TokenServer
from tools.kafka.local import KafkaUnavailable, LocalKafka, classpath, free_ports
from tools.support.receiver import Receiver
from tools.support.workers import Worker, armstream, eventually, new_prefix

USER, PASSWORD, TOKEN = "armstream", "pa55-w0rd-in-no-log", "t0ken-in-no-log"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
TOPIC_RIGHTS = ("CREATE", "READ", "WRITE", "DESCRIBE_CONFIGS")
CONFIG = """
[experiments.checkout]
arms = ["a", "b"]
metrics = [{ name = "purchase" }]
window = "1h"
"""
CLIENT_CERTIFICATE = {"tls_cert_file": "client.pem", "tls_key_file": "client.key"}
LOGIN = {"sasl_username": USER, "sasl_password": PASSWORD}
# By listener, the settings that it takes. Files are in the cluster's folder.
WAYS_IN = {
    "MUTUAL": {"security_protocol": "SSL", "tls_ca_file": "ca.pem", **CLIENT_CERTIFICATE},
    "LOGIN_TLS": {"security_protocol": "SASL_SSL", "tls_ca_file": "ca.pem", **LOGIN},
    "LOGIN": {"security_protocol": "sasl_plaintext", "sasl_mechanism": "scram-sha-256", **LOGIN},
    "OAUTH": {
        "security_protocol": "SASL_SSL",
        "tls_ca_file": "ca.pem",
        "sasl_mechanism": "OAUTHBEARER",
        **LOGIN,
    },
    "PLAINTEXT": {},
    "ASTRAY": {},
}
WITHOUT_LOGIN = dict.fromkeys(LOGIN)


def write_certificates(folder):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    stranger.cert_pem.write_to_path(folder / "other-ca.pem")
    stranger.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(folder / "stranger.pem")
    client = authority.issue_cert("client.test", common_name=USER)
    client.cert_chain_pems[0].write_to_path(folder / "client.pem")
    client.private_key_pem.write_to_path(folder / "client.key")
    (folder / "locked.key").write_bytes(pkcs8(client, serialization.BestAvailableEncryption(b"lock")))
    broker = authority.issue_cert("127.0.0.1")
    chain = broker.cert_chain_pems[0].bytes()
    (folder / "broker.pem").write_bytes(pkcs8(broker, serialization.NoEncryption()) + chain)


def pkcs8(certificate, encryption):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


class SecuredKafka(LocalKafka):
    def _default_properties(self):
        """Listener ASTRAY advertises an address that its clients cannot use."""
        advertised = self.addresses | {"ASTRAY": self.addresses["LOGIN"]}
        listeners = ",".join(f"{name}://{address}" for name, address in advertised.items())
        return super()._default_properties() | {"advertised.listeners": listeners}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    write_certificates(folder)
    (folder / "experiments.toml").write_text(CONFIG)
    modules = "org.apache.kafka.common.security"
    scram = f"{modules}.scram.ScramLoginModule required;"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]+).*$/$1/,DEFAULT",
        "listener.name.login.sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "listener.name.login.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.login_tls.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.login_tls.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.login_tls.plain.sasl.jaas.config": (
            f'{modules}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": (
            f"{modules}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";'
        ),
        # Any value has a session end with its token.
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "group.max.session.timeout.ms": 60_000,
        "create.topic.policy.class.name": "ManagedPolicy",
    }
    listeners = {
        "MUTUAL": "SSL",
        "LOGIN_TLS": "SASL_SSL",
        "LOGIN": "SASL_PLAINTEXT",
        "ASTRAY": "PLAINTEXT",
        "OAUTH": "SASL_SSL",
    }
    try:
        policy = Path(__file__).with_name("ManagedPolicy.java")
        subprocess.run(["javac", "-proc:none", "-cp", classpath(), "-d", folder, policy], check=True)
        java_path = os.pathsep.join([classpath(), str(folder)])
        broker = SecuredKafka(
            folder, properties, listeners=listeners, scram_users={USER: PASSWORD}, java_path=java_path
        )
    except KafkaUnavailable as error:
        give_up(str(error))
    with broker:
        yield broker


def granted_prefix(broker, topic_rights=TOPIC_RIGHTS, group_rights=("READ",)):
    prefix = new_prefix()
    topics = ResourcePattern(Resource.TOPIC, f"{prefix}.", ACLResourcePatternType.PREFIXED)
    rights = [(right, topics) for right in topic_rights]
    rights += [(right, ResourcePattern(Resource.GROUP, prefix)) for right in group_rights]
    acls = [
        ACL(f"User:{USER}", "*", ACLOperation[right], ACLPermissionType.ALLOW, on) for right, on in rights
    ]
    with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
        assert not admin.create_acls(acls)["failed"]
    return prefix


def variables(cluster, listener, **changes):
    settings = {"broker": cluster.addresses[listener], **WAYS_IN[listener], **changes}
    return {
        f"ARMSTREAM_{name.upper()}": str(cluster.directory / value) if name.endswith("_file") else value
        for name, value in settings.items()
        if value is not None
    }


def succeed(env, *arguments):
    result = armstream(*arguments, env=os.environ | env)
    assert (result.returncode, PASSWORD in result.stdout + result.stderr) == (0, False), result.stderr
    return result.stdout


def refusal(env, *arguments):
    """The one line that a refused command prints."""
    result = armstream(*arguments, env=os.environ | env, timeout=60)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert PASSWORD not in line
    return line


def status_error(env):
    """In this process, which saves starting one for each case."""
    error = CliRunner().invoke(app, ["status"], env=env).exception
    assert isinstance(error, ArmstreamError), error
    assert PASSWORD not in str(error)
    return str(error)


@pytest.fixture(scope="module")
def deployments(secured):
    """Deployments on one cluster, by their way in. Each has an experiment of the same name."""
    ways = {
        "certificate": variables(secured, "MUTUAL"),
        "plain": variables(secured, "LOGIN_TLS"),
        "scram": variables(secured, "LOGIN"),
    }
    found = {}
    with ExitStack() as running:
        for way, env in ways.items():
            env["ARMSTREAM_TOPIC_PREFIX"] = granted_prefix(secured)
            own = {"CONFIG": secured.directory / "experiments.toml", "SHARDS": 2, "TOKEN": TOKEN}
            own |= {"LOG_LEVEL": "debug", "LOG_FORMAT": "json"}
            worker = Worker(env=env | {f"ARMSTREAM_{name}": str(value) for name, value in own.items()})
            running.callback(worker.kill)
            found[way] = worker, env
        for worker, _ in found.values():
            worker.wait_ready()
        yield found


@pytest.mark.parametrize(("way", "units"), [("certificate", 3), ("plain", 5), ("scram", 7)])
def test_each_way_in_serves_its_own_deployment_and_logs_no_secret(deployments, way, units):
    worker, env = deployments[way]
    exposures = [{"experiment": "checkout", "unit": unit} for unit in range(units)]
    code, decisions = worker.request("/v1/assign", exposures, BEARER)
    assert code == 200, decisions
    assert {decision["reason"] for decision in decisions} == {"new"}  # the others have the same units
    assert worker.request("/v1/outcomes", {"unit": 0, "metric": "purchase"}, BEARER)[0] == 202
    eventually(lambda: worker.request("/v1/experiments/checkout", None, BEARER)[1]["units"] == units)
    (row,) = json.loads(succeed(env, "experiment", "pause", "checkout", "--json"))
    assert (row["state"], row["units"]) == ("paused", units)

    assert worker.stop() == 0
    entries = [json.loads(line) for line in worker.log().splitlines()]
    assert {"time", "level", "logger", "message"} == {key for entry in entries for key in entry}
    assert entries[-1]["message"] == "stopped"
    assert PASSWORD not in worker.log()
    assert TOKEN not in worker.log()


def test_the_audit_needs_only_to_read_topics_and_describe_the_group(secured, deployments, tmp_path):
    worker, env = deployments["plain"]
    worker.stop()
    prefix = env["ARMSTREAM_TOPIC_PREFIX"]
    env = variables(secured, "LOGIN_TLS", sasl_mechanism="SCRAM-SHA-512", topic_prefix=prefix)
    with KafkaAdminClient(bootstrap_servers=secured.address) as admin:
        everything = ResourcePattern(Resource.TOPIC, f"{prefix}.", ACLResourcePatternType.PREFIXED)
        rights = [(ACLOperation[right], everything) for right in TOPIC_RIGHTS if right != "READ"]
        rights.append((ACLOperation.READ, ResourcePattern(Resource.GROUP, prefix)))
        admin.create_acls(
            [ACL(f"User:{USER}", "*", right, ACLPermissionType.DENY, on) for right, on in rights]
        )
    succeed(env, "export", "--out", tmp_path / "log")
    succeed(env, "replay")
    assert "TopicAuthorizationFailed" in refusal(env, "experiment", "stop", "checkout")


@pytest.mark.parametrize(
    ("listener", "changes", "cause"),
    [
        ("LOGIN_TLS", {"sasl_password": PASSWORD + "x"}, "refused the username or password"),
        ("LOGIN", {"sasl_username": "nobody"}, "refused the username or password"),
        ("LOGIN", {"sasl_mechanism": "PLAIN"}, "does not offer PLAIN"),
        ("LOGIN", {"security_protocol": None, **WITHOUT_LOGIN}, "is it a PLAINTEXT listener"),
        ("LOGIN", {"security_protocol": "SASL_SSL"}, "is it a SASL_SSL listener"),
        ("PLAINTEXT", WAYS_IN["LOGIN"], "does not use SASL"),
        (
            "LOGIN_TLS",
            {"security_protocol": "SASL_PLAINTEXT", "tls_ca_file": None},
            "SASL_PLAINTEXT listener",
        ),
        ("LOGIN_TLS", {"tls_ca_file": "other-ca.pem"}, "certificate is not trusted"),
        ("MUTUAL", dict.fromkeys(CLIENT_CERTIFICATE), "--tls-cert-file"),
        ("MUTUAL", {"tls_cert_file": "stranger.pem", "tls_key_file": None}, "--tls-cert-file"),
        ("MUTUAL", {"tls_key_file": "locked.key"}, "locked.key is encrypted"),
        ("MUTUAL", {"tls_ca_file": "absent.pem"}, "absent.pem"),
        ("MUTUAL", {"tls_cert_file": None}, "needs its certificate"),
        ("ASTRAY", {}, "its advertised.listeners"),
        ("LOGIN", {}, "TopicAuthorizationFailed"),
    ],
)
def test_a_refused_connection_names_the_cause(secured, listener, changes, cause):
    assert cause in status_error(variables(secured, listener, **changes))


@pytest.mark.parametrize("command", [["worker"], ["experiment", "list"]])
def test_a_wrong_password_ends_a_command_with_one_line(secured, command):
    env = variables(secured, "LOGIN_TLS", sasl_password=PASSWORD + "x", log_level="debug")
    assert "refused the username or password" in refusal(env, *command)


def test_a_certificate_for_another_name_is_not_trusted(secured):
    address = secured.addresses["MUTUAL"].replace("127.0.0.1", "localhost")
    assert "Hostname mismatch" in status_error(variables(secured, "MUTUAL", broker=address))


def test_a_broker_that_is_down_is_named_unless_another_answers(secured):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert status_error({"ARMSTREAM_BROKER": down}).endswith(f"at {down}: connection refused")
        assert "there is no deployment" in refusal({}, "status", "--broker", f"{down},{secured.address}")


def test_a_worker_that_may_not_join_its_group_says_so_and_exits(secured):
    env = variables(secured, "LOGIN", topic_prefix=granted_prefix(secured, group_rights=()), shards="1")
    worker = Worker("--log-level", "error", env=env)
    try:
        assert worker.process.wait(60) == 2, worker.log()
    finally:
        worker.kill()
    (line,) = worker.log().splitlines()
    assert "do not allow Read on group" in line


def test_a_session_timeout_that_the_broker_refuses_is_named(secured):
    env = {"ARMSTREAM_BROKER": secured.address, "ARMSTREAM_TOPIC_PREFIX": new_prefix()}
    line = refusal(
        env,
        "worker",
        "--shards",
        1,
        "--session-timeout",
        61,
        "--log-level",
        "error",
        "--port",
        *free_ports(1),
    )
    assert "--session-timeout 61 is not between" in line


def test_topics_are_made_without_the_tuning_that_a_policy_refuses(secured, caplog):
    with closing(Admin(KafkaSettings((secured.address,), Topics.named(new_prefix())))) as admin:
        create_missing_topics(admin, shards=1)
        (found,) = admin.configs([admin.settings.topics.policies]).values()
        with pytest.raises(ArmstreamError, match=r"PolicyViolation.*max.message.bytes is too large"):
            admin.create({new_prefix(): (1, {"max.message.bytes": 2**24, "segment.ms": 1})}, None)
    assert (found["cleanup.policy"], found["segment.bytes"]) == ("compact", "52428800")
    assert sorted(record.args[0] for record in caplog.records if record.msg.startswith("Kafka refuses")) == [
        "min.cleanable.dirty.ratio",
        "segment.ms",
        "unclean.leader.election.enable",
    ]


@pytest.fixture
def tokens(secured):
    with TokenServer(USER, PASSWORD, secured.directory / "broker.pem") as server:
        yield server


def test_oauth_sessions_are_renewed_without_a_failed_request_or_a_logged_secret(secured, tokens):
    tokens.lifetime_s = 4
    env = variables(
        secured, "OAUTH", oauth_token_url=tokens.url, oauth_scope="kafka", oauth_extensions="pool=a"
    )
    env["ARMSTREAM_TOPIC_PREFIX"] = granted_prefix(secured)
    config = secured.directory / "experiments.toml"
    with Worker("--config", config, "--shards", 1, "--log-level", "debug", env=env) as worker:
        answers, issued = [], len(tokens.issued)

        def has_outlived_its_first_sessions():
            answers.append(worker.request("/v1/assign", {"experiment": "checkout", "unit": len(answers)})[0])
            return len(tokens.issued) >= issued + 3

        eventually(has_outlived_its_first_sessions)
        (row,) = json.loads(succeed(env, "experiment", "pause", "checkout", "--json"))
    assert (set(answers), row["state"]) == ({200}, "paused")
    assert not [secret for secret in (PASSWORD, *tokens.issued) if secret in worker.log()]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sasl_password": PASSWORD + "x"}, "the token server answered 401 invalid_client"),
        ({"oauth_scope": "other"}, "it refused the OAuth token"),
        ({"oauth_token_url": None}, "needs --oauth-token-url"),
        ({"oauth_token_url": f"https://me:{PASSWORD}@127.0.0.1/"}, "with no user or password"),
        ({"oauth_extensions": "pool"}, "is written NAME=VALUE"),
        ({"sasl_mechanism": "PLAIN"}, "need a SASL protocol and --sasl-mechanism OAUTHBEARER"),
    ],
)
def test_a_refused_oauth_login_names_the_cause(secured, tokens, changes, cause):
    settings = {"oauth_token_url": tokens.url, "oauth_scope": "kafka"} | changes
    assert cause in status_error(variables(secured, "OAUTH", **settings))


def test_a_worker_whose_acls_lack_the_notifications_topic_says_so_and_still_posts(secured):
    prefix = granted_prefix(secured)
    topic = ResourcePattern(Resource.TOPIC, f"{prefix}.notifications")
    with KafkaAdminClient(bootstrap_servers=secured.address) as admin:
        denial = ACL(f"User:{USER}", "*", ACLOperation.ALL, ACLPermissionType.DENY, topic)
        assert not admin.create_acls([denial])["failed"]
    config = secured.directory / "brief.toml"
    config.write_text(CONFIG.replace('window = "1h"', 'window = "1s"\ngrace = "1s"'))
    options = "--topic-prefix", prefix, "--shards", 1, "--config", config
    with Receiver() as receiver, Worker(*options, env=variables(secured, "LOGIN") | receiver.env) as worker:
        assert worker.request("/v1/assign", {"experiment": "checkout", "unit": "u"})[0] == 200
        (told,) = eventually(receiver.accepted)
    assert told["verdict"]["kind"] == "racing"
    assert f"topic {prefix}.notifications does not exist, or Kafka's ACLs hide it" in worker.log()
