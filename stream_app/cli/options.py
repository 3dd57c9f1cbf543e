"""Options that several commands share. Each is also read from ARMSTREAM_ and its name in capitals."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.runtime.deployment import Deployment
    from stream_app.runtime.destination import Destination
    from stream_app.runtime.kafka.settings import KafkaSettings

DEFAULT_DATA_DIR = Path("armstream-data")


def setting(name: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    envvar = f"ARMSTREAM_{name.replace('-', '_').upper()}"
    return typer.Option(f"--{name}", help=help, metavar=metavar, envvar=envvar, show_envvar=False, **more)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Target:
    """Which deployment a command is about."""

    broker: Annotated[str | None, setting("broker", "Kafka brokers, joined by commas.", "HOST:PORT")] = None
    data_dir: Annotated[
        Path | None,
        setting("data-dir", f"Data folder, when there is no broker [default: {DEFAULT_DATA_DIR}].", "DIR"),
    ] = None
    topic_prefix: Annotated[str, setting("topic-prefix", "Starts topic names, and names the group.")] = (
        "armstream"
    )
    exposures_topic: Annotated[str | None, setting("exposures-topic", "[default: PREFIX.exposures]")] = None
    outcomes_topic: Annotated[str | None, setting("outcomes-topic", "[default: PREFIX.outcomes]")] = None
    decisions_topic: Annotated[str | None, setting("decisions-topic", "[default: PREFIX.decisions]")] = None
    dead_letters_topic: Annotated[
        str | None, setting("dead-letters-topic", "[default: PREFIX.dead-letters]")
    ] = None
    security_protocol: Annotated[
        str, setting("security-protocol", "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL.")
    ] = "PLAINTEXT"
    sasl_mechanism: Annotated[
        str, setting("sasl-mechanism", "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.")
    ] = "PLAIN"
    sasl_username: Annotated[str | None, setting("sasl-username", "The SASL user, or OAuth's client id.")] = (
        None
    )
    sasl_password: Annotated[str | None, setting("sasl-password", "Prefer ARMSTREAM_SASL_PASSWORD.")] = (
        dataclasses.field(default=None, repr=False)
    )
    tls_ca_file: Annotated[Path | None, setting("tls-ca-file", "Certificates to trust (PEM).", "FILE")] = None
    tls_cert_file: Annotated[Path | None, setting("tls-cert-file", "Client certificate (PEM).", "FILE")] = (
        None
    )
    tls_key_file: Annotated[Path | None, setting("tls-key-file", "Its private key (PEM).", "FILE")] = None
    oauth_token_url: Annotated[
        str | None, setting("oauth-token-url", "Where OAUTHBEARER gets tokens.", "URL")
    ] = None
    oauth_scope: Annotated[str | None, setting("oauth-scope", "The scope to ask for.")] = None
    oauth_extensions: Annotated[
        str | None, setting("oauth-extensions", "For the broker, joined by commas.", "NAME=VALUE")
    ] = None
    schema_registry: Annotated[
        str | None, setting("schema-registry", "For Avro and Protobuf sources.", "URL")
    ] = dataclasses.field(default=None, repr=False)
    schema_registry_login: Annotated[
        str | None,
        setting("schema-registry-login", "Prefer ARMSTREAM_SCHEMA_REGISTRY_LOGIN.", "USER:PASSWORD"),
    ] = dataclasses.field(default=None, repr=False)
    schema_registry_ca_file: Annotated[
        Path | None, setting("schema-registry-ca-file", "Certificates to trust for it (PEM).", "FILE")
    ] = None

    def __post_init__(self) -> None:
        if self.broker == "":
            raise ArmstreamError("--broker is empty; give HOST:PORT, or leave it out to run embedded")
        if self.broker and self.data_dir:
            raise ArmstreamError("give --broker or --data-dir, not both (ARMSTREAM_ variables count too)")

    @property
    def folder(self) -> Path:
        return self.data_dir or DEFAULT_DATA_DIR

    @property
    def is_undecided(self) -> bool:
        """Nothing names a deployment, and the default folder is not here: often a forgotten flag."""
        return not (self.broker or self.data_dir or self.folder.exists())

    def kafka(self) -> "KafkaSettings":
        from stream_app.cli.logs import quiet_libraries
        from stream_app.runtime.kafka.settings import KafkaSettings, RegistrySettings, Security, Topics

        quiet_libraries()
        if not self.broker:
            raise ArmstreamError("this needs a Kafka deployment; give --broker")
        topics = Topics.named(
            self.topic_prefix,
            exposures=self.exposures_topic,
            outcomes=self.outcomes_topic,
            decisions=self.decisions_topic,
            dead_letters=self.dead_letters_topic,
        )
        security = Security(
            self.security_protocol.upper(),
            self.sasl_mechanism.upper(),
            self.sasl_username,
            self.sasl_password,
            self.tls_ca_file,
            self.tls_cert_file,
            self.tls_key_file,
            self.oauth_token_url,
            self.oauth_scope,
            self.oauth_extensions,
        )
        brokers = tuple(broker.strip() for broker in self.broker.split(","))
        registry = None
        if self.schema_registry:
            registry = RegistrySettings(
                self.schema_registry, self.schema_registry_login, self.schema_registry_ca_file
            )
        elif self.schema_registry_login or self.schema_registry_ca_file:
            raise ArmstreamError("a registry's login or CA file needs --schema-registry URL")
        return KafkaSettings(brokers, topics, self.topic_prefix, security, registry)

    def open(
        self,
        *,
        create: bool = False,
        shards: int | None = None,
        replicas: int | None = None,
        change_topics: bool = False,
        uses_topics: bool = True,
    ) -> "Deployment":
        """Without `uses_topics`, it may leave out the flags of a deployment's renamed topics."""
        if self.broker:
            from stream_app.runtime.kafka.deployment import KafkaDeployment
            from stream_app.runtime.kafka.topics import create_missing_topics

            deployment = KafkaDeployment(self.kafka(), check_topics=uses_topics and not change_topics)
            if create:
                create_missing_topics(deployment.admin, shards, replicas)
            if change_topics:
                deployment.change_topics()
            return deployment
        from stream_app.runtime.embedded.deployment import EmbeddedDeployment
        from stream_app.runtime.embedded.store import Store

        if self.is_undecided and not create:
            raise ArmstreamError(
                f"there is no folder {self.folder} here; give the worker's --data-dir, or --broker for Kafka"
            )
        return EmbeddedDeployment(Store(self.folder, create=create, shards=shards))

    def destination(self, replicas: int | None) -> "Destination":
        if self.broker:
            from stream_app.runtime.kafka.destination import KafkaDestination

            return KafkaDestination(self.kafka(), replicas)
        from stream_app.runtime.embedded.destination import FolderDestination

        return FolderDestination(self.folder)


@dataclass(frozen=True)
class Creation:
    """How a deployment is laid out, when a command is the first to use it."""

    shards: Annotated[
        int | None,
        setting("shards", "Fixed at creation; bounds the workers [default: 8, embedded 1].", min=1, max=1024),
    ] = None
    replication_factor: Annotated[
        int | None, setting("replication-factor", "Of new topics [default: 3, or all brokers].", min=1)
    ] = None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options, such as Target, as one parameter."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    parameters = [parameter for name, parameter in own.items() if name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
