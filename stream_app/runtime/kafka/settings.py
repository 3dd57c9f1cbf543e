"""Where a deployment's topics are, and how to connect to them."""

import re
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from stream_app.errors import ArmstreamError
from stream_app.model.sources import TOPIC_NAME
from stream_app.runtime.kafka.oauth import Tokens
from stream_app.service.loopback import is_loopback

DEFAULT_SHARDS = 8
PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")


@dataclass(frozen=True)
class Topics:
    exposures: str
    outcomes: str
    decisions: str
    dead_letters: str
    shards: str
    tallies: str
    policies: str
    snapshots: str
    replies: str
    notifications: str

    @classmethod
    def named(cls, prefix: str = "armstream", **chosen: str | None) -> "Topics":
        names = {
            role: chosen.get(role) or f"{prefix}.{role.replace('_', '-')}"
            for role in cls.__dataclass_fields__
        }
        for name in names.values():
            if not re.fullmatch(TOPIC_NAME, name):
                raise ArmstreamError(f"topic name {name!r} may hold only letters, digits, '.', '_' and '-'")
            if list(names.values()).count(name) > 1:
                raise ArmstreamError(f"topic {name!r} is named for two purposes")
        return cls(**names)


@dataclass(frozen=True)
class Security:
    protocol: str = "PLAINTEXT"
    sasl_mechanism: str = "PLAIN"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    token_url: str | None = field(default=None, repr=False)
    scope: str | None = None
    extensions: str | None = None

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise ArmstreamError(f"security protocol {self.protocol!r} is not one of {', '.join(PROTOCOLS)}")
        if self.sasl_mechanism not in MECHANISMS:
            raise ArmstreamError(
                f"SASL mechanism {self.sasl_mechanism!r} is not one of {', '.join(MECHANISMS)}"
            )
        if self.uses_sasl and not (self.username and self.password):
            raise ArmstreamError(f"{self.protocol} needs a SASL username and password")
        if not self.uses_sasl and (self.username or self.password):
            raise ArmstreamError("a SASL username or password needs the protocol SASL_SSL or SASL_PLAINTEXT")
        if not self.uses_tls and (self.ca_file or self.cert_file or self.key_file):
            raise ArmstreamError("TLS files need the protocol SSL or SASL_SSL")
        if self.key_file and not self.cert_file:
            raise ArmstreamError("a TLS key file needs its certificate; give --tls-cert-file")
        if self.uses_sasl and self.sasl_mechanism == "OAUTHBEARER":
            _check_token_url(self.token_url)
            _parse_extensions(self.extensions)
        elif self.token_url or self.scope or self.extensions:
            raise ArmstreamError("the --oauth options need a SASL protocol and --sasl-mechanism OAUTHBEARER")

    @cached_property
    def tokens(self) -> Tokens | None:
        if not (self.token_url and self.username and self.password):
            return None
        tls = self.ssl_context() or ssl.create_default_context()
        tls.load_default_certs()  # a cluster with an authority of its own often has a public token server
        client = self.username, self.password
        return Tokens(self.token_url, client, self.scope, _parse_extensions(self.extensions), tls)

    @property
    def uses_sasl(self) -> bool:
        return self.protocol.startswith("SASL")

    @property
    def uses_tls(self) -> bool:
        return self.protocol.endswith("SSL")

    def ssl_context(self) -> ssl.SSLContext | None:
        if not self.uses_tls:
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            # Python 3.13 sets it, and refuses an authority made by `openssl req -x509`, which Kafka takes.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, self._refuse_encrypted_key)
        except OSError as error:
            files = ", ".join(str(file) for file in (self.ca_file, self.cert_file, self.key_file) if file)
            raise ArmstreamError(f"cannot load the TLS files {files}: {error}") from None
        return context

    def _refuse_encrypted_key(self) -> NoReturn:
        """OpenSSL would ask on the terminal, for every connection."""
        raise ArmstreamError(
            f"the TLS key in {self.key_file or self.cert_file} is encrypted; give a plain one"
        )


def _check_token_url(url: str | None) -> None:
    """No message quotes it, since it may hold a password."""
    if not url:
        raise ArmstreamError("OAUTHBEARER needs --oauth-token-url")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ArmstreamError("--oauth-token-url is not a URL") from None
    if not parts.hostname or "@" in parts.netloc:
        raise ArmstreamError("--oauth-token-url is written https://HOST/PATH, with no user or password")
    if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname)):
        raise ArmstreamError("--oauth-token-url must be https off loopback, since the secret is sent to it")


def _parse_extensions(text: str | None) -> dict[str, str]:
    pairs = [re.fullmatch(r"([A-Za-z]+)=([ -~]+)", each.strip()) for each in text.split(",")] if text else []
    if not all(pairs):
        raise ArmstreamError("--oauth-extensions is written NAME=VALUE, and several are joined by commas")
    return {pair[1]: pair[2] for pair in pairs if pair}


@dataclass(frozen=True)
class RegistrySettings:
    """No message quotes the URL or the login."""

    url: str = field(repr=False)
    login: str | None = field(default=None, repr=False)
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        # A password with a bare "/", "?" or "#" would otherwise be taken for a host and a path.
        form = r"https?://([^/?#\s]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^?#@\s]*)?"
        if not re.fullmatch(form, self.url, re.IGNORECASE):
            raise ArmstreamError(
                "--schema-registry is one URL, written http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH]; "
                "percent-encode any punctuation in a password"
            )
        if self.login is not None and ("@" in self.url or ":" not in self.login):
            raise ArmstreamError("--schema-registry-login is written USER:PASSWORD, with none in the URL")
        if self.ca_file and not self.url.lower().startswith("https"):
            raise ArmstreamError("--schema-registry-ca-file needs a URL that starts with https")

    @property
    def address(self) -> str:
        return re.sub("//.*@", "//", self.url).rstrip("/")

    @property
    def credentials(self) -> str | None:
        """As USER:PASSWORD."""
        if in_url := re.search("//(.*)@", self.url):
            return unquote(in_url[1] if ":" in in_url[1] else f"{in_url[1]}:")
        return self.login and self.login.strip()  # a secret that was made with echo ends in a newline

    def ssl_context(self) -> ssl.SSLContext | None:
        return Security("SSL", ca_file=self.ca_file).ssl_context()


@dataclass(frozen=True)
class KafkaSettings:
    brokers: tuple[str, ...]
    topics: Topics = field(default_factory=Topics.named)
    group: str = "armstream"
    security: Security = field(default_factory=Security)
    registry: RegistrySettings | None = None

    def __post_init__(self) -> None:
        for broker in self.brokers:
            match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", broker)
            if not match or not 0 < int(match[1]) < 65536:
                # The value is left out, since a URL pasted here may hold a password.
                raise ArmstreamError("a broker is written HOST:PORT, and several are joined by commas")

    def connection(self) -> dict[str, Any]:
        """Arguments for kafka-python's clients."""
        security = self.security
        arguments: dict[str, Any] = {
            "bootstrap_servers": list(self.brokers),
            "client_id": "armstream",
            "security_protocol": security.protocol,
            "ssl_context": security.ssl_context(),
        }
        if security.uses_sasl:
            arguments["sasl_mechanism"] = security.sasl_mechanism
        if security.tokens:
            arguments["sasl_oauth_token_provider"] = security.tokens
        elif security.uses_sasl:
            arguments["sasl_plain_username"] = security.username
            arguments["sasl_plain_password"] = security.password
        return arguments
