"""Carries a cluster's traffic to its controllers over loopback, so that one node can be cut off."""

import asyncio
import re
import struct
import threading
from contextlib import suppress

CHUNK_BYTES = 1 << 16


class ControllerProxy:
    """`controllers` are addresses by node id. `addresses` are the ones that lead to them through this."""

    def __init__(self, controllers):
        self.cut_off = None  # a node's id
        self.addresses = {}
        self._controllers, self._listening = controllers, threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._listening.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._closing, servers = asyncio.get_running_loop(), asyncio.Event(), []
        for node in self._controllers:
            servers.append(await asyncio.start_server(self._carrier_to(node), "127.0.0.1", 0))
            self.addresses[node] = f"127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}"
        self._listening.set()
        await self._closing.wait()
        for server in servers:
            server.close()

    def _carrier_to(self, callee):
        async def carry(from_caller, to_caller):
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                size = await from_caller.readexactly(4)
                request = await from_caller.readexactly(int.from_bytes(size))
                ends = _caller_of(request), callee
                if not self._is_cut(ends):
                    host, port = self._controllers[callee].split(":")
                    from_callee, to_callee = await asyncio.open_connection(host, port)
                    to_callee.write(size + request)
                    await asyncio.gather(
                        self._copy(from_caller, to_callee, ends), self._copy(from_callee, to_caller, ends)
                    )
            to_caller.close()

        return carry

    async def _copy(self, reader, writer, ends):
        try:
            while (data := await reader.read(CHUNK_BYTES)) and not self._is_cut(ends):
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()

    def _is_cut(self, ends):
        return ends.count(self.cut_off) == 1


def _caller_of(request):
    """A node's client ids end in its own id."""
    (length,) = struct.unpack_from(">h", request, 8)
    return int(re.search(rb"\d+$", request[10 : 10 + length])[0])
