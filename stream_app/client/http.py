"""Assigns and tracks over HTTP."""

import logging
import random
import re
import time
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
import urllib3

from stream_app.client.base import Tracker
from stream_app.client.cache import AnswerCache
from stream_app.client.events import Decision, Outcome
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.model.encoding import (
    Arm,
    Attributes,
    Number,
    Time,
    Unit,
    encode_exposures,
    encode_outcome,
    listed,
    plain_id,
)
from stream_app.model.segments import SEGMENTS_HEADER

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 1.0
KEPT_CONNECTIONS = 16
WARNING_INTERVAL_S = 10
# After a call that got no answer, those that the cache can serve do not wait for a worker for this long.
RESPITE_S = 5.0

T = TypeVar("T")


class RefusedError(ArmstreamError):
    """The worker refused the request, and would refuse it again."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Refusal(msgspec.Struct):
    error: str


class _Accepted(msgspec.Struct):
    accepted: int


class _Reply(NamedTuple, Generic[T]):
    body: T
    segmented_by: tuple[str, ...]


class Client(Tracker):
    """Threads may share one. A call retries until `timeout` seconds have passed; every retry is safe."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:6066",
        *,
        token: str | None = None,
        timeout: float = 1.0,
        cache_entries: int = 10_000,
        cache_bytes: int = 16 * 1024 * 1024,
        cache_max_age: float = 86_400,
    ):
        # Neither value is quoted in its message, since both may hold a secret.
        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ArmstreamError("the URL is written http://HOST:PORT or https://HOST:PORT, with no password")
        if token and not re.fullmatch(r"[!-~]+", token.strip()):
            raise ArmstreamError("a token has only ASCII characters, and no space")
        if not timeout > 0:
            raise ArmstreamError(f"timeout is {timeout}; it must be above 0")
        self._url, self._timeout = url.rstrip("/"), timeout
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token.strip()}"
        self._pool = urllib3.PoolManager(headers=headers, maxsize=KEPT_CONNECTIONS, retries=False)
        self._jitter = random.Random()
        self._cache = AnswerCache(cache_entries, cache_bytes, cache_max_age)
        self._quiet_until_s = self._respite_until_s = 0.0

    def close(self) -> None:
        self._pool.clear()

    def assign(
        self,
        experiment: str,
        unit: Unit,
        *,
        attributes: Attributes = None,
        fallback: str | None = None,
        fallback_payload: Any = None,
        ts: Time = None,
        arm: Arm = None,
        propensity: Number = None,
    ) -> Decision:
        """The unit's arm. If no worker answers, the last answer; failing that, `fallback` or an error.

        `arm` and `propensity` are for an external experiment: what another system chose, and its chance.
        """
        return self.assign_many(
            experiment,
            [unit],
            attributes=[attributes],
            fallback=fallback,
            fallback_payload=fallback_payload,
            ts=ts,
            arms=None if arm is None else [arm],
            propensities=[propensity],
        )[0]

    def assign_many(
        self,
        experiment: str,
        units: Iterable[Unit],
        *,
        attributes: Attributes | Iterable[Attributes] = None,
        fallback: str | None = None,
        fallback_payload: Any = None,
        ts: Time = None,
        arms: Arm | Iterable[Arm] = None,
        propensities: Number | Iterable[Number] = None,
    ) -> list[Decision]:
        """At most 10,000 units. Give `attributes`, `arms` or `propensities` once for all, or one for each."""
        ids = listed(units)
        # Whoever reports an arm that another system chose needs to know whether the report arrived.
        uses_cache = arms is None
        try:
            ids = list(map(plain_id, ids))
            exposures = encode_exposures(experiment, ids, ts, arms, propensities, attributes)
            names = list(map(str, ids))
            if uses_cache and (recalled := self._recalled_in_respite(experiment, names, exposures)):
                return recalled
            decisions, segmented_by = self._ask(experiment, exposures)
        except ArmstreamError as error:
            names = list(map(str, ids))
            cached: list[Decision | None] = [None] * len(names)
            if uses_cache and isinstance(error, UnavailableError):
                cached = self._cache.recall(experiment, names, exposures)
            if cached and all(cached):
                self._warn("cached", experiment, error)
                return list(filter(None, cached))
            if fallback is None:
                raise
            self._warn("fallback", experiment, error)
            return [
                decision or Decision(experiment, name, fallback, fallback_payload, reason="fallback")
                for name, decision in zip(names, cached, strict=True)
            ]
        if uses_cache:
            self._cache.keep(experiment, names, decisions, exposures, segmented_by)
        return decisions

    def track_many(self, outcomes: Iterable[Outcome]) -> None:
        """At most 10,000, durable once it returns. After an error the same objects may be sent again."""
        self._call("/v1/outcomes", list(map(encode_outcome, outcomes)), _Accepted)

    def status(self, experiment: str) -> dict[str, Any]:
        return self._call(f"/v1/experiments/{quote(experiment, safe='')}", None, dict[str, Any]).body

    def _recalled_in_respite(
        self, experiment: str, units: list[str], exposures: list[bytes]
    ) -> list[Decision] | None:
        if not self._respite_until_s:
            return None
        if (now_s := time.monotonic()) >= self._respite_until_s:
            self._respite_until_s = now_s + self._timeout  # this call finds out for the other threads
            return None
        cached = list(filter(None, self._cache.recall(experiment, units, exposures)))
        return cached if len(cached) == len(units) else None

    def _ask(self, experiment: str, exposures: list[bytes]) -> _Reply[list[Decision]]:
        try:
            reply = self._call("/v1/assign", exposures, list[Decision])
        except UnavailableError:
            self._respite_until_s = time.monotonic() + RESPITE_S
            raise
        except RefusedError as error:
            self._respite_until_s = 0.0
            if error.status == 404:
                self._cache.forget(experiment)
            raise
        self._respite_until_s = 0.0
        return reply

    def _warn(self, instead: str, experiment: str, error: ArmstreamError) -> None:
        if time.monotonic() >= self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + WARNING_INTERVAL_S
            log.warning("using the %s arm of %r: %s", instead, experiment, error)

    def _call(self, path: str, events: list[bytes] | None, reply_type: type[T]) -> _Reply[T]:
        body = None if events is None else b"[%s]" % b",".join(events)
        deadline_s, pause_s = time.monotonic() + self._timeout, FIRST_PAUSE_S
        left_s = self._timeout
        while True:
            try:
                return self._attempt(path, body, reply_type, left_s)
            except (urllib3.exceptions.HTTPError, msgspec.DecodeError, UnavailableError) as error:
                wait_s = pause_s * self._jitter.uniform(0.5, 1)
                left_s = deadline_s - time.monotonic() - wait_s
                if left_s <= 0:
                    raise UnavailableError(
                        f"no answer from {self._url} within {self._timeout:g} s: {error}"
                    ) from None
            time.sleep(wait_s)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def _attempt(self, path: str, body: bytes | None, reply_type: type[T], timeout_s: float) -> _Reply[T]:
        method, timeout = "GET" if body is None else "POST", urllib3.Timeout(total=timeout_s)
        response = self._pool.request(method, self._url + path, body=body, timeout=timeout, redirect=False)
        if response.status < 300:
            names = msgspec.json.decode(response.headers.get(SEGMENTS_HEADER, "[]"), type=tuple[str, ...])
            return _Reply(msgspec.json.decode(response.data, type=reply_type), names)
        try:
            message = msgspec.json.decode(response.data, type=_Refusal).error
        except msgspec.DecodeError:  # a proxy's own page
            message = f"HTTP {response.status} from {self._url}"
        if response.status in (408, 429) or response.status >= 500:
            raise UnavailableError(message)
        raise RefusedError(response.status, message)
