"""One event loop iteration reads and parses a bounded part of each upload."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from uvicorn.server import ServerState

from app.api.request_body import MAX_CHUNK_BYTES, FormReader
from app.api.server import _HttpProtocol


def test_large_message_is_parsed_in_bounded_chunks():
    content = bytes(range(256)) * 1000

    async def iterate_messages():
        yield content

    async def list_chunks():
        request = SimpleNamespace(stream=iterate_messages)
        return [chunk async for chunk in FormReader(lambda _: None)._iterate_chunks(request)]

    chunks = asyncio.run(list_chunks())
    assert b"".join(chunks) == content
    assert max(map(len, chunks)) == MAX_CHUNK_BYTES


def test_socket_is_read_in_bounded_chunks():
    async def measure_first_read():
        loop = asyncio.get_running_loop()
        first_read = loop.create_future()
        protocol = _HttpProtocol(uvicorn.Config(lambda: None, log_config=None), ServerState(), {})
        protocol.data_received = lambda data: first_read.done() or first_read.set_result(len(data))
        sender, receiver = socket.socketpair()
        with sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MAX_CHUNK_BYTES)
            sender.setblocking(False)
            assert sender.send(bytes(2 * MAX_CHUNK_BYTES)) > MAX_CHUNK_BYTES
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, receiver)
            byte_count = await first_read
            transport.close()
        return byte_count

    assert asyncio.run(measure_first_read()) == MAX_CHUNK_BYTES


def test_simultaneous_disconnections_are_handled_in_separate_iterations():
    reader = FormReader(lambda _: None)

    async def receive_disconnect():
        return {"type": "http.disconnect"}

    async def read_upload():
        with pytest.raises(ClientDisconnect):
            await anext(reader._iterate_chunks(Request({"type": "http"}, receive_disconnect)))

    async def list_completion_counts():
        tasks = [asyncio.create_task(read_upload()) for _ in range(5)]
        counts = [0]
        while counts[-1] < len(tasks):
            await asyncio.sleep(0)
            counts.append(sum(task.done() for task in tasks))
        await asyncio.gather(*tasks)
        return counts

    assert set(asyncio.run(list_completion_counts())) == set(range(6))
