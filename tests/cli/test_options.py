"""Flags and variables that choose a deployment."""

import pytest
import typer
from typer.testing import CliRunner

from stream_app.cli.options import Target, with_option_groups
from stream_app.errors import ArmstreamError


def settings_from(*flags, **variables):
    app, found = typer.Typer(), []

    @app.command()
    @with_option_groups
    def command(target: Target):
        found.append(target.kafka())

    env = {f"ARMSTREAM_{name}": value for name, value in variables.items()}
    CliRunner().invoke(app, flags, env=env, catch_exceptions=False)
    return found[0]


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    settings = settings_from(
        "--topic-prefix",
        "flag",
        TOPIC_PREFIX="variable",
        BROKER="a:1, [::1]:2",
        OUTCOMES_TOPIC="o",
        DATA_DIR="",
    )
    assert (settings.brokers, settings.group) == (("a:1", "[::1]:2"), "flag")
    assert (settings.topics.dead_letters, settings.topics.outcomes) == ("flag.dead-letters", "o")


def test_settings_do_not_show_the_password():
    login = {"SECURITY_PROTOCOL": "SASL_SSL", "SASL_USERNAME": "me", "SASL_PASSWORD": "hidden"}
    settings = settings_from(BROKER="a:1", **login)
    assert settings.connection()["sasl_plain_password"] == "hidden"
    assert "hidden" not in repr(settings) + repr(Target(sasl_password="hidden"))


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"DATA_DIR": "here"}, "not both"),
        ({"BROKER": "kafka://me:hidden@a:1"}, "HOST:PORT"),
        ({"BROKER": "a:65536"}, "HOST:PORT"),
        ({"TOPIC_PREFIX": "a b"}, "may hold only"),
        ({"OUTCOMES_TOPIC": "armstream.exposures"}, "two purposes"),
        ({"SECURITY_PROTOCOL": "TLS"}, "not one of PLAINTEXT, SSL"),
        ({"SASL_MECHANISM": "GSSAPI"}, "not one of PLAIN, SCRAM"),
        ({"SECURITY_PROTOCOL": "SASL_SSL", "SASL_PASSWORD": "hidden"}, "needs a SASL username"),
        # Ignoring these two would connect in the clear, against the user's intent.
        ({"SASL_USERNAME": "me", "SASL_PASSWORD": "hidden"}, "needs the protocol SASL_SSL"),
        ({"TLS_CA_FILE": "ca.pem"}, "need the protocol SSL"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_connecting(variables, complaint):
    with pytest.raises(ArmstreamError, match=complaint) as refusal:
        settings_from(**{"BROKER": "a:1"} | variables)
    assert "hidden" not in str(refusal.value)
