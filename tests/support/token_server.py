"""An OAuth token server on loopback, for the client credentials grant. Its tokens are unsigned JWTs."""

import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus


def _encoded(part):
    return base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        status, answer = self.server.answer(tuple(map(unquote_plus, login.split(":"))), form)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class TokenServer(ThreadingHTTPServer):
    def __init__(self, client_id, secret, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.client, self.lifetime_s, self.issued = (client_id, secret), 3_600, []
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}/token"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, client, form):
        if client != self.client or form["grant_type"] != "client_credentials":
            return 401, {"error": "invalid_client", "error_description": f"{client} is wrong"}
        claims = {"sub": client[0], "scope": form.get("scope", ""), "exp": time.time() + self.lifetime_s}
        self.issued.append(f"{_encoded({'alg': 'none'})}.{_encoded(claims)}.")
        return 200, {"access_token": self.issued[-1], "token_type": "Bearer", "expires_in": self.lifetime_s}
