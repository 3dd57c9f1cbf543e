"""Tokens and TLS settings, without a broker."""

import ssl
from types import SimpleNamespace

import pytest

from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.kafka import oauth
from stream_app.runtime.kafka.settings import Security
from tests.support.token_server import TokenServer

CLIENT = "shop:eu", "s3cret +%ü"


def security(url):
    return Security("SASL_PLAINTEXT", "OAUTHBEARER", *CLIENT, token_url=url)


def test_a_token_is_renewed_at_half_its_life_and_outlasts_a_failing_server(monkeypatch, caplog):
    def token_at(seconds):
        monkeypatch.setattr(oauth, "time", SimpleNamespace(monotonic=lambda: seconds))
        return tokens.token()

    with TokenServer(*CLIENT) as server:
        server.lifetime_s, tokens = 100, security(server.url).tokens
        assert [token_at(0), token_at(49), token_at(50)] == [server.issued[n] for n in (0, 0, 1)]
        server.client = None
        assert token_at(149) == server.issued[1]
        with pytest.raises(UnavailableError, match=r"answered 401 invalid_client$"):
            token_at(152)
        server.client = CLIENT
        assert token_at(160) == server.issued[2]
    assert caplog.messages == ["cannot renew the OAuth token: the token server answered 401 invalid_client"]


@pytest.mark.parametrize("answer", [[], {}, {"access_token": "a\x01b"}])
def test_an_answer_without_a_token_is_named(answer):
    with TokenServer(*CLIENT) as server:
        server.answer = lambda *_: (200, answer)
        with pytest.raises(UnavailableError, match="gave no access token"):
            security(server.url).tokens.token()


def test_the_secret_leaves_the_machine_only_over_tls():
    with pytest.raises(ArmstreamError, match="must be https off loopback"):
        security("http://login.invalid/token")  # refused as a setting; nothing connects


def test_an_authority_need_not_pass_the_strict_checks_of_newer_pythons(monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda **_: strict)
    context = Security("SSL").ssl_context()
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
