"""A webhook's receiver on loopback."""

import base64
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

SECRET = "whsec_" + base64.b64encode(b"a key that is in no log, ever...").decode()
PATH = "/hooks/in-no-log"


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes
    answer: object
    at_s: float

    @property
    def record(self):
        return json.loads(self.body)


class Receiver:
    """`answer` is a status, "hang", "endless", "garbage" or "close", or gives one for a record."""

    def __init__(self, answer=204, tls=None):
        self.answer, self.answer_headers, self.posts, self.closed = answer, {}, [], threading.Event()
        self.endless_bytes = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}{PATH}"
        self.env = {"ARMSTREAM_WEBHOOK": self.url, "ARMSTREAM_WEBHOOK_SECRET": SECRET}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def accepted(self):
        return [post.record for post in self.posts if post.answer == 204]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server.receiver, self.rfile.read(int(self.headers["content-length"]))
        answer = receiver.answer(json.loads(body)) if callable(receiver.answer) else receiver.answer
        receiver.posts.append(Post(self.path, dict(self.headers), body, answer, time.time()))
        with suppress(OSError):
            self._answer(receiver, answer)

    def _answer(self, receiver, answer):
        if answer == "hang":
            receiver.closed.wait()
        elif answer == "garbage":
            self.wfile.write(f"what is {self.path}?\r\n\r\n".encode())
        elif answer != "close":
            self.send_response(200 if answer == "endless" else answer, self.path)
            for header in receiver.answer_headers.items():
                self.send_header(*header)
            self.end_headers()
            while answer == "endless" and not receiver.closed.is_set():
                receiver.endless_bytes += self.wfile.write(bytes(65_536))

    def log_message(self, *_):
        pass
