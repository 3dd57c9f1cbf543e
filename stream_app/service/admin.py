"""The admin API: definitions and commands over HTTP, by the same path as those of the command line."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from aiohttp import web

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply, Change, Delete, Restart, Switch
from stream_app.engine.log.rows import ExperimentRow
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.model.config import MAX_NAME_CHARS, build_experiment, check_names, naming, refuse_unknown_keys
from stream_app.model.definitions import Definitions
from stream_app.model.reasons import FINAL_STATES, State
from stream_app.model.segments import MAX_SEGMENTS, arms_by_segment
from stream_app.service.backend import Backend, UnconfirmedError
from stream_app.service.bodies import body_of
from stream_app.service.replies import Refusal, RequestError, json_response
from stream_app.views import shipping
from stream_app.views.commands import open_at_command

PATH = "/v1/experiments/{name:[^/]+}"
BY = "HTTP"
USER_HEADER = "X-Armstream-User"
MAX_USER_CHARS = 200
MAX_LABEL_CHARS = 3_300  # of 8 attributes, with the longest names and values

Order = Apply | Change | Switch | Restart | Delete
Arm = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_CHARS)]


class NoArguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


class EnableArguments(NoArguments):
    arm: Arm


class DisableArguments(EnableArguments):
    why: Annotated[str, msgspec.Meta(max_length=commands.MAX_WHY_CHARS)] = ""


class ShipArguments(EnableArguments):
    """With `after_windows`, units whose windows are open keep their arms, and count first.

    `segments` gives some their own arms, by labels such as "platform=ios". With `by_segment`, each of the
    others that has a closed unit gets its `best_arm`.
    """

    after_windows: bool = False
    segments: Annotated[dict[Label, Arm], msgspec.Meta(max_length=MAX_SEGMENTS)] = {}
    by_segment: bool = False


class CommandAnswer(msgspec.Struct):
    """What a command did, or in a dry run would do. `state` is the present one, and null if there is none."""

    experiment: str
    command: str
    dry_run: bool
    state: State | None
    changes: list[str]  # of a definition
    cautions: list[str]  # what it allows, and probably does not mean
    dropped_windows: int  # by `ship` or `stop`
    segments: dict[str, str]  # those that a `ship` gives their own arms, by label


class Verb(NamedTuple):
    summary: str
    arguments: type[NoArguments]
    command: Callable[[int, str, Any], Order]  # of the time, the experiment and the arguments


VERBS = {
    "pause": Verb(
        "Gives new units the control, uncounted. Units already in keep their arms.",
        NoArguments,
        lambda at_ms, name, _: Change(at_ms, name, "paused"),
    ),
    "resume": Verb(
        "Draws new units again.", NoArguments, lambda at_ms, name, _: Change(at_ms, name, "running")
    ),
    "stop": Verb(
        "Gives everyone the control. Open windows are dropped.",
        NoArguments,
        lambda at_ms, name, _: Change(at_ms, name, "stopped"),
    ),
    "ship": Verb(
        "Gives everyone this arm, or each segment its own, whatever the verdict.",
        ShipArguments,
        lambda at_ms, name, given: Change(
            at_ms, name, "shipping" if given.after_windows else "shipped", given.arm, given.segments
        ),
    ),
    "disable": Verb(
        "Takes an arm from everyone at once. Its units get the control.",
        DisableArguments,
        lambda at_ms, name, given: Switch(at_ms, name, given.arm, disabled=True, why=given.why),
    ),
    "enable": Verb(
        "Gives a disabled arm back.",
        EnableArguments,
        lambda at_ms, name, given: Switch(at_ms, name, given.arm, disabled=False),
    ),
    "restart": Verb(
        "Sets the results so far aside, and counts afresh.",
        NoArguments,
        lambda at_ms, name, _: Restart(at_ms, name),
    ),
    "delete": Verb(
        "Removes an experiment that has ended, and its results.",
        NoArguments,
        lambda at_ms, name, _: Delete(at_ms, name),
    ),
}


class Admin:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> list[web.RouteDef]:
        return [
            web.put(PATH, self._define),
            web.delete(PATH, partial(self._command, VERBS["delete"])),
            *(web.post(f"{PATH}/{word}", partial(self._command, verb)) for word, verb in VERBS.items()),
        ]

    async def _define(self, request: web.Request) -> web.Response:
        name, table = _name_in(request), await _object_in(request)
        try:
            config = build_experiment(name, table)
        except ArmstreamError as error:
            raise RequestError(400, str(error)) from None
        return await self._answer(request, name, Apply(_now_ms(), [config]))

    async def _command(self, verb: Verb, request: web.Request) -> web.Response:
        name, given = _name_in(request), await _object_in(request)
        try:
            refuse_unknown_keys(given, verb.arguments.__struct_fields__)
            arguments = msgspec.convert(given, verb.arguments)
        except (ArmstreamError, msgspec.ValidationError) as error:
            raise RequestError(400, f"the body: {str(error).replace('`$.', '`')}") from None
        by_segment = isinstance(arguments, ShipArguments) and arguments.by_segment
        return await self._answer(request, name, verb.command(_now_ms(), name, arguments), by_segment)

    async def _answer(
        self, request: web.Request, name: str, command: Order, by_segment: bool = False
    ) -> web.Response:
        command.by, command.who, dry_run = BY, _who(request), _is_dry_run(request)
        try:
            return json_response(await self._carry_out(name, command, dry_run, by_segment))
        except UnconfirmedError as error:
            # With no Retry-After, since a second `restart` is not the same as one.
            cause = f"{error}; the command may still apply, so read the history before you send it again"
            return json_response(Refusal(cause, may_apply=True), 503)
        except UnavailableError as error:
            cause = f"the command was not logged, and will not apply: {error}"
            return json_response(Refusal(cause, may_apply=False), 503, {"Retry-After": "1"})
        except RequestError:
            raise
        except ArmstreamError as error:
            raise RequestError(self._status_of_refusal(command), str(error)) from None

    async def _carry_out(self, name: str, command: Order, dry_run: bool, by_segment: bool) -> CommandAnswer:
        backend = self._backend
        await backend.refresh()
        before, changes, cautions = backend.table.experiments.get(name), [], []
        if isinstance(command, Apply):
            changes = commands.changes_of(command, backend.table)[name]
            cautions = list(Definitions(command.experiments, []).cautions())
        elif isinstance(command, Change) and command.arm is not None and before:
            command.segments = await asyncio.to_thread(_segments_of, before, command, by_segment)
            if before.config.segments and not commands.refusal(command, backend.table):
                cautions = (await asyncio.to_thread(shipping.objections, before, command)).of_segments
        if not dry_run:
            await backend.execute(command)
        elif refusal := commands.refusal(command, backend.table):
            raise ArmstreamError(refusal)
        row, dropped = backend.table.experiments.get(name), 0
        ends = isinstance(command, Change) and command.state in FINAL_STATES
        if ends and row and before:
            dropped = open_at_command(before, row)
        state, summary = row.state if row else None, commands.summary(command)
        segments = command.segments if isinstance(command, Change) else {}
        return CommandAnswer(name, summary, dry_run, state, changes, cautions, dropped, segments)

    def _status_of_refusal(self, command: Order) -> int:
        if isinstance(command, Apply):
            return 409
        row = self._backend.table.experiments.get(command.experiment)
        if row is None:
            return 404
        arms = {getattr(command, "arm", None), *getattr(command, "segments", {}).values()}
        return 409 if arms <= {None, *row.config.arms} else 400


def _segments_of(row: ExperimentRow, ship: Change, by_segment: bool) -> dict[str, str]:
    try:
        if by_segment:
            return shipping.with_best_arms(row, ship.arm or "", ship.segments)
        with naming(f"experiment {row.config.name!r}"):
            arms_by_segment(row.config.segments, "", ship.segments)
    except ArmstreamError as error:
        raise RequestError(400, str(error)) from None
    return ship.segments


def _now_ms() -> int:
    return time.time_ns() // 10**6


def _name_in(request: web.Request) -> str:
    """What can be no experiment's name is kept out of the log."""
    name = request.match_info["name"]
    try:
        name.encode()
        check_names("the name", [name])
    except UnicodeEncodeError:
        raise RequestError(400, "the name is not UTF-8") from None
    except ArmstreamError as error:
        raise RequestError(400, str(error)) from None
    return name


async def _object_in(request: web.Request) -> dict[str, Any]:
    try:
        return msgspec.json.decode((await body_of(request)).strip() or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(400, f"the body is not a JSON object: {error}") from None


def _is_dry_run(request: web.Request) -> bool:
    """Strict, since a misspelt dry run would be a real one."""
    given = [(key, value.lower()) for key, value in request.query.items()]
    if given not in ([], [("dry_run", "true")], [("dry_run", "false")]):
        raise RequestError(400, "the query must be dry_run=true, dry_run=false or absent")
    return given == [("dry_run", "true")]


def _who(request: web.Request) -> str:
    """An odd name is tidied and not refused, so that it never stands in the way of a `disable`."""
    sent = request.headers.get(USER_HEADER, "").encode(errors="surrogateescape")
    try:
        name = sent.decode()
    except UnicodeDecodeError:  # as Python's and Node's clients send it
        name = sent.decode("latin-1")
    return re.sub(r"[\s\0-\x1f\x7f-\x9f]+", " ", name).strip()[:MAX_USER_CHARS] or request.remote or ""
