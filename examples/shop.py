"""A one-page shop that tests the colour of its button.

armstream worker --config examples/experiments.toml
python examples/shop.py

Then open http://127.0.0.1:8000; each private window is a new shopper. The results are at http://127.0.0.1:6066.
"""

import argparse
import html
import logging
import os
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from stream_app.client import ArmstreamError, Client, Outcome

PRICE = 19.99
COLOURS = {"control": "grey", "green": "green", "blue": "blue"}
PAGE = """<!doctype html><title>Shop</title><h1>Teapot, ${price}</h1>
<form method="post" action="/buy?order={order}">
<button style="color: white; background: {colour}">Buy</button></form>"""


class Shop(BaseHTTPRequestHandler):
    experiments: Client

    def do_GET(self) -> None:
        if self.path != "/":
            return self.send_error(404)
        shopper = self._shopper() or uuid.uuid4().hex
        # Ask only when the shopper is about to see the button. If no worker answers, the shop still works.
        decision = self.experiments.assign("checkout", shopper, fallback="control")
        page = PAGE.format(price=PRICE, order=uuid.uuid4().hex, colour=COLOURS[decision.arm])
        return self._answer(page, shopper)

    def do_POST(self) -> None:
        shopper, order = self._shopper(), parse_qs(self.path.partition("?")[2]).get("order")
        if not shopper or not order:
            return self.send_error(400)
        try:
            # The order is the outcomes' id, so a form that is sent twice counts once.
            self.experiments.track_many(
                [Outcome(shopper, "purchase", id=order[0]), Outcome(shopper, "revenue", PRICE, id=order[0])]
            )
        except ArmstreamError as error:
            logging.warning("an order was not tracked: %s", error)
        return self._answer(
            f"<!doctype html><title>Shop</title>Thanks for order {html.escape(order[0])}.", shopper
        )

    def _shopper(self) -> str | None:
        cookie = re.search(r"\bshopper=([0-9a-f]{32})", self.headers.get("Cookie", ""))
        return cookie[1] if cookie else None

    def _answer(self, page: str, shopper: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Set-Cookie", f"shopper={shopper}; HttpOnly; SameSite=Lax")
        self.end_headers()
        self.wfile.write(page.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A one-page shop that tests the colour of its button.")
    parser.add_argument("--worker", default="http://127.0.0.1:6066", help="an armstream worker's URL")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=0.5, help="seconds that a page may wait for its arm")
    options = parser.parse_args()
    Shop.experiments = Client(
        options.worker, token=os.environ.get("ARMSTREAM_TOKEN"), timeout=options.timeout
    )
    print(f"The shop is at http://127.0.0.1:{options.port}", flush=True)
    ThreadingHTTPServer(("127.0.0.1", options.port), Shop).serve_forever()
