"""GrpcServer and Rpc: gRPC's C core, driven from one thread through its completion queue.

This is the layer beneath `grpc.server` and `grpc.aio.server`. They take three times its CPU time for a call,
in threads, locks and tasks. grpcio does not document it, so no other module touches it.
"""

from __future__ import annotations

import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from tailrace.registry.errors import Error
from tailrace.serve.config import read_ssl
from tailrace.serve.logs import log
from tailrace.serve.settings import Settings
from tailrace.serve.status import Code, Response, StatusError, late

ACCEPTED_AT_ONCE = 32  # calls that the core may hand over before any has been looked at
TICK_SECONDS = 0.1

cygrpc: Any = sys.modules.get("grpc._cython.cygrpc")  # `check_grpcio` says so if it is not there


class Outbox:
    """Responses that other threads leave for the server's to send.

    Each operation frees the GIL. Two threads that both sent would pass it to and fro, and double their cost.
    """

    def __init__(self, thread: threading.Thread) -> None:
        self.thread, self._sends, self._announced = thread, deque[Callable[[], None]](), False

    def put(self, send: Callable[[], None], call: Any) -> None:
        self._sends.append(send)
        if not self._announced:
            self._announced = True
            call.start_server_batch((), self.flush)  # an empty one completes at once, and wakes the thread

    def flush(self, event: Any = None) -> None:
        self._announced = False
        while self._sends:
            self._sends.popleft()()


class Rpc:
    """One call. Its operations return at once, and each one's tag is what to call when it completes."""

    def __init__(self, event: Any, limit: float, calls: set[Rpc], outbox: Outbox) -> None:
        self._call, self._calls, self._outbox, details = event.call, calls, outbox, event.call_details
        self.method: bytes = details.method
        self.seconds = min(limit, details.deadline - time.time())
        self.deadline = time.monotonic() + self.seconds
        self.open, self.writing, self._has_headers = True, False, False
        self._reading: tuple[Callable[[bytes], object], Callable[[StatusError], object]] | None = None
        self._unwatched = threading.Lock()  # whoever takes it asks to hear of the call's end
        calls.add(self)

    def read(self, received: Callable[[bytes], object], failed: Callable[[StatusError], object]) -> None:
        """One of the two is called, on the server's thread."""
        self._reading = received, failed
        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), self._received)

    def write(self, message: bytes) -> None:
        """One of a stream of responses. Nothing more may be sent while it is `writing`."""
        self.writing = True
        self._send([cygrpc.SendMessageOperation(message, 0)], self._written)

    def finish(self, response: Response | None = None) -> None:
        """From any thread. A lone call does not wait for the server's to wake."""
        if len(self._calls) == 1 or threading.current_thread() is self._outbox.thread:
            self._finish(response)
        else:
            self._outbox.put(partial(self._finish, response), self._call)

    def _finish(self, response: Response | None) -> None:
        code, cause = (response.code, response.cause) if isinstance(response, StatusError) else (Code.OK, "")
        operations = [cygrpc.SendStatusFromServerOperation(None, code, cause.encode(), 0)]
        if isinstance(response, bytes):
            operations.append(cygrpc.SendMessageOperation(response, 0))
        if self._unwatched.acquire(blocking=False):
            self._send([*operations, cygrpc.ReceiveCloseOnServerOperation(0)], self._closed)
        else:
            self._send(operations, None)

    def watch(self) -> None:
        """From now on, `open` shows whether the client has gone. A quick call is spared the cost of that."""
        if self._unwatched.acquire(blocking=False):
            self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    def cancel(self, error: StatusError) -> None:
        self._call.cancel(error.code, error.cause)

    def _send(self, operations: list[Any], tag: Callable[[Any], None] | None) -> None:
        if not self._has_headers:
            self._has_headers = True
            operations.append(cygrpc.SendInitialMetadataOperation(None, 0))
        self._call.start_server_batch(operations, tag)

    def _received(self, event: Any = None) -> None:
        if self._reading:
            (received, failed), self._reading = self._reading, None
            body = event and event.batch_operations[0].message()
            if body is None:  # also for one over the limit, which the core tells the client
                failed(StatusError(Code.CANCELLED, "the call ended without a request"))
            else:
                received(body)

    def _written(self, event: Any) -> None:
        self.writing = False

    def _closed(self, event: Any) -> None:
        self.open = False
        self._calls.remove(self)
        self._received()


class GrpcServer:
    """Its flags and files are checked when it is made, which is before the models are loaded.

    `accept` is given each new call, and `tick` is called every `TICK_SECONDS`. Neither may block.
    """

    def __init__(self, settings: Settings, accept: Callable[[Rpc], None], tick: Callable[[], None]) -> None:
        check_grpcio()
        self._accept, self._tick, self._limit = accept, tick, settings.grpc_timeout_in_ms / 1e3
        self._credentials = _credentials(settings.ssl_config_file) if settings.ssl_config_file else None
        self._queue, self._core = cygrpc.CompletionQueue(), cygrpc.Server(_channel_arguments(settings), False)
        self._core.register_completion_queue(self._queue)
        self._calls: set[Rpc] = set()
        self._accepting = True
        self.should_exit = self.drained = False
        self.thread = threading.Thread(target=self._serve, name="grpc", daemon=True)
        self._outbox = Outbox(self.thread)

    def start(self, addresses: list[str]) -> None:
        for address in addresses:
            if not self._core.add_http2_port(address.encode(), self._credentials):
                hint = "; is the key in --ssl_config_file that of its certificate?" * bool(self._credentials)
                raise Error(f"cannot listen on {address} for gRPC{hint}")
        self._core.start()
        for _ in range(ACCEPTED_AT_ONCE):
            self._await_call()
        self.thread.start()

    def _serve(self) -> None:
        due = 0.0
        while not self.drained:
            try:
                if (now := time.monotonic()) >= due:
                    due = now + TICK_SECONDS
                    self._tend(now)
                _complete(self._queue.poll(time.time() + TICK_SECONDS))
            except Exception:  # such as running out of memory. The other calls go on
                log.exception("a gRPC call failed")

    def _await_call(self) -> None:
        self._core.request_call(self._queue, self._queue, self._arrived)

    def _arrived(self, event: Any) -> None:
        if self._accepting:
            self._await_call()
        if event.success:
            self._accept(Rpc(event, self._limit, self._calls, self._outbox))

    def _tend(self, now: float) -> None:
        self._outbox.flush()  # what an error has left there
        for rpc in self._calls:
            rpc.watch()
            if now > rpc.deadline:
                rpc.cancel(late(rpc.seconds))
        self._tick()
        if self.should_exit and self._accepting:
            self._accepting = False
            self._core.shutdown(self._queue, self._shut_down)

    def _shut_down(self, event: Any) -> None:
        self.drained = True


def check_grpcio() -> None:
    """That its lower layer has what this module uses, so that the start fails and not each call."""
    try:
        cygrpc.ReceiveMessageOperation(0), cygrpc.ReceiveCloseOnServerOperation(0)
        cygrpc.SendInitialMetadataOperation(None, 0), cygrpc.SendMessageOperation(b"", 0)
        cygrpc.SendStatusFromServerOperation(None, Code.OK, b"", 0)
        _ = cygrpc.Server((), False).request_call, cygrpc.CompletionQueue.poll, cygrpc.Call.start_server_batch
    except (AttributeError, TypeError) as problem:
        raise Error(
            f"grpcio {grpc.__version__} is not as the server expects ({problem});"
            ' install tailrace with its "serve" extra, which chooses a version that is'
        ) from None


def _complete(event: Any) -> None:
    if event.tag:
        event.tag(event)


def _credentials(file: str) -> Any:
    ssl = read_ssl(file)
    pair = cygrpc.SslPemKeyCertPair(ssl.server_key.encode(), ssl.server_cert.encode())
    return cygrpc.server_credentials_ssl(ssl.custom_ca.encode() or None, [pair], ssl.client_verify)


def _channel_arguments(settings: Settings) -> tuple[tuple[str, int | str], ...]:
    arguments: dict[str, int | str] = {
        "grpc.max_receive_message_length": min(settings.max_request_bytes, 2**31 - 1),
        "grpc.so_reuseport": int(settings.workers > 1),
    }
    for argument in filter(None, settings.grpc_channel_arguments.split(",")):
        key, equals, value = map(str.strip, argument.partition("="))
        if not equals:
            raise Error(f"--grpc_channel_arguments takes KEY=VALUE pairs, not {argument!r}")
        is_int32 = re.fullmatch("-?[0-9]{1,10}", value) and abs(int(value)) < 2**31
        arguments[key] = int(value) if is_int32 else value
    return tuple(arguments.items())
