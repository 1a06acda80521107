"""Clients for the load generator, which write frames made beforehand and so leave the cores to the server.

grpcio's own client takes more CPU time for a request than the server does. `GrpcClient` speaks only as much
HTTP/2 as a unary call needs.
"""

from __future__ import annotations

import asyncio
import re
import struct
from collections import deque
from collections.abc import Callable

import grpc

PREDICT = "/tensorflow.serving.PredictionService/Predict"

Done = Callable[[str, bytes], None]  # it is given the status and the body

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
HEADER_TABLE_SIZE, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 1, 4, 5
FIRST_WINDOW, LARGEST_WINDOW = 65_535, 2**31 - 1
FRAME = struct.Struct(">IBI")  # the length and the type, the flags, and the stream
CODES = {b"%d" % code.value[0]: code.name for code in grpc.StatusCode}


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    @classmethod
    async def connect(cls, port: int) -> Connection:
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    async def close(self) -> None:
        self.transport.close()


class GrpcClient(Connection):
    """One connection, for any number of calls at once."""

    FIELDS = (
        *((":method", "POST"), (":scheme", "http"), (":path", PREDICT), (":authority", "localhost")),
        *(("content-type", "application/grpc"), ("te", "trailers")),
    )
    # The first call puts them in the server's table, and the others refer to that, as real clients do.
    FIRST_HEAD = b"".join(b"\x40%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in FIELDS)
    HEAD = bytes(range(0x80 + 61 + len(FIELDS), 0x80 + 61, -1))

    def __init__(self) -> None:
        self.unread, self.stream, self.received = b"", -1, 0
        self.calls: dict[int, tuple[Done, list[bytes]]] = {}
        self.unsent: deque[tuple[int, bytes]] = deque()
        self.window, self.stream_windows = FIRST_WINDOW, {}  # the second is beyond the initial size
        self.settings = {INITIAL_WINDOW_SIZE: FIRST_WINDOW, MAX_FRAME_SIZE: 16_384}

    @staticmethod
    def framed(body: bytes) -> bytes:
        return b"\0" + len(body).to_bytes(4) + body

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        settings = struct.pack(">HIHI", HEADER_TABLE_SIZE, 0, INITIAL_WINDOW_SIZE, LARGEST_WINDOW)
        more = frame(WINDOW_UPDATE, 0, 0, (LARGEST_WINDOW - FIRST_WINDOW).to_bytes(4))
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, settings) + more)

    def send(self, request: bytes, done: Done) -> None:
        stream = self.stream = self.stream + 2
        self.calls[stream], self.stream_windows[stream] = (done, []), 0
        self.unsent.append((stream, request))
        self.flush([frame(HEADERS, END_HEADERS, stream, self.FIRST_HEAD if stream == 1 else self.HEAD)])

    def flush(self, frames: list[bytes]) -> None:
        while self.unsent:
            stream, data = self.unsent[0]
            if stream not in self.calls:  # it has been turned away
                self.unsent.popleft()
                continue
            own_window = self.settings[INITIAL_WINDOW_SIZE] + self.stream_windows[stream]
            if (size := min(len(data), self.window, own_window, self.settings[MAX_FRAME_SIZE])) <= 0:
                break
            self.window -= size
            self.stream_windows[stream] -= size
            frames.append(frame(DATA, END_STREAM * (size == len(data)), stream, data[:size]))
            if size == len(data):
                self.unsent.popleft()
            else:
                self.unsent[0] = stream, memoryview(data)[size:]
        if frames:
            self.transport.write(b"".join(frames))

    def data_received(self, data: bytes) -> None:
        data, at, replies = self.unread + data, 0, []
        while at + FRAME.size <= len(data):
            head, flags, stream = FRAME.unpack_from(data, at)
            if (end := at + FRAME.size + (head >> 8)) > len(data):
                break
            kind, payload, at = head & 255, data[at + FRAME.size : end], end
            if kind == DATA:
                self.calls[stream][1].append(payload)
                self.received += len(payload)
            elif kind == HEADERS and flags & END_STREAM:
                self.end(stream, CODES[re.search(rb"grpc-status[\1\2](\d\d?)", payload)[1]])
            elif kind == WINDOW_UPDATE and not stream:
                self.window += int.from_bytes(payload)
            elif kind == WINDOW_UPDATE and stream in self.calls:
                self.stream_windows[stream] += int.from_bytes(payload)
            elif kind == RST_STREAM and stream in self.calls:
                self.end(stream, "RST_STREAM")
            elif kind == PING and not flags & ACK:
                replies.append(frame(PING, ACK, 0, payload))
            elif kind == SETTINGS and not flags & ACK:
                self.settings.update(struct.iter_unpack(">HI", payload))
                self.transport.write(frame(SETTINGS, ACK, 0))
        if self.received > LARGEST_WINDOW // 2:
            replies.append(frame(WINDOW_UPDATE, 0, 0, self.received.to_bytes(4)))
            self.received = 0
        self.unread = data[at:]
        self.flush(replies)

    def end(self, stream: int, status: str) -> None:
        done, parts = self.calls.pop(stream)
        del self.stream_windows[stream]
        done(status, b"".join(parts)[5:])

    def connection_lost(self, problem: Exception | None) -> None:
        for stream in list(self.calls):
            self.end(stream, "lost")

    @property
    def free(self) -> bool:
        return not self.transport.is_closing()


class RestClient(Connection):
    """One connection, for one request at a time."""

    HEAD = b"POST /v1/models/default:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"

    def __init__(self) -> None:
        self.unread = b""
        self.done: Done | None = None

    @classmethod
    def framed(cls, body: bytes) -> bytes:
        return cls.HEAD % len(body) + body

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def send(self, request: bytes, done: Done) -> None:
        self.done = done
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self.unread += data
        head, blank_line, body = self.unread.partition(b"\r\n\r\n")
        if blank_line and len(body) == int(head.partition(b"content-length:")[2].split()[0]):
            self.end("OK" if head[9:12] == b"200" else head[9:12].decode(), body)

    def end(self, status: str, body: bytes) -> None:
        done, self.done, self.unread = self.done, None, b""
        if done:
            done(status, body)

    def connection_lost(self, problem: Exception | None) -> None:
        self.end("lost", b"")

    @property
    def free(self) -> bool:
        return not (self.done or self.transport.is_closing())


class GrpcioClient:
    """The real one, on a connection of its own."""

    free, framed = True, staticmethod(bytes)

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.predict, self.close, self.tasks = channel.unary_unary(PREDICT), channel.close, set()

    @classmethod
    async def connect(cls, port: int) -> GrpcioClient:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        await (channel := grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)).channel_ready()
        return cls(channel)

    def send(self, request: bytes, done: Done) -> None:
        self.tasks.add(task := asyncio.create_task(self.call(request, done)))
        task.add_done_callback(self.tasks.remove)

    async def call(self, request: bytes, done: Done) -> None:
        try:
            done("OK", await self.predict(request))
        except grpc.RpcError as error:
            done(error.code().name, b"")


CLIENTS = {"grpc": GrpcClient, "grpcio": GrpcioClient, "rest": RestClient}
