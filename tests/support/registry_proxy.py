"""Stands in front of a real schema registry, to fail as registries do and to add what that one lacks."""

import json
import re
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import urllib3

NOT_FOUND = 404, b'{"error_code": 40403, "message": "Schema not found"}'


class RegistryProxy:
    """A context manager. It gives each schema a GUID, as Confluent's registry does.

    `fault` takes a path. It gives a status and a body, "hang", "hang up", or None for the registry's answer.
    """

    def __init__(self, registry_url, login=None, tls=None):
        self.fault, self.paths = lambda path: None, []
        self._target, self._login, self._closing = registry_url, login, threading.Event()
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = proxy._answer(self)
                if answer == "hang":
                    proxy._closing.wait()
                elif answer != "hang up":
                    self.send_response(answer[0])
                    self.send_header("Content-Length", str(len(answer[1])))
                    self.end_headers()
                    self.wfile.write(answer[1])

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        self.paths.append(request.path)
        if (
            self._login
            and request.headers["Authorization"] != f"Basic {b64encode(self._login.encode()).decode()}"
        ):
            return 401, f"{request.headers['Authorization']} is not {self._login}".encode()
        if fault := self.fault(request.path):
            return fault
        answer = urllib3.request(
            request.command,
            self._target + re.sub("guids/([^?]+)", lambda guid: f"ids/{UUID(guid[1]).int}", request.path),
            body=request.rfile.read(int(request.headers.get("Content-Length", 0))) or None,
            headers={"Content-Type": "application/json"},
        )
        if request.command == "POST" and answer.status == 200:
            return 200, json.dumps(answer.json() | {"guid": str(UUID(int=answer.json()["id"]))}).encode()
        return answer.status, answer.data
