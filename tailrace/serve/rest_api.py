"""The REST API, as an ASGI application: its routes, and how a body is read."""

from __future__ import annotations

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from google.protobuf.json_format import MessageToDict

from tailrace.registry.errors import Error, FeedError
from tailrace.serve.inference import Call
from tailrace.serve.json_requests import METHODS
from tailrace.serve.json_values import dump
from tailrace.serve.manager import Target
from tailrace.serve.messages import Message, new
from tailrace.serve.service import Request, Service
from tailrace.serve.status import Code, Response, StatusError, as_status, late

LIVE, READY = "/health/live", "/health/ready"
_MODEL = r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?"
ROUTES = {"POST": re.compile(f"{_MODEL}:({'|'.join(METHODS)})"), "GET": re.compile(f"{_MODEL}(/metadata)?")}
JSON, TEXT = b"application/json", b"text/plain; version=0.0.4; charset=utf-8"
CORS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
LARGE_BYTES = 1 << 18  # more than this is decoded on a thread, and other requests go on
GZIP = 16 + zlib.MAX_WBITS

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]


class RestRequest(Request):
    entrypoint = "REST"

    def __init__(self, service: Service, api: str, target: Target, scope: Event, receive: Receive) -> None:
        super().__init__(service, api, service.settings.rest_api_timeout_in_ms / 1e3)
        self.target, self.headers, self.receive = target, dict(scope["headers"]), receive
        self.response: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    async def answer(self) -> Response:
        try:
            async with asyncio.timeout(self.seconds):
                try:
                    self.admit()
                    body = await self._read()
                except asyncio.CancelledError:
                    self.finish(error := late(self.seconds, "arrive", 408))
                    return error
                except Exception as problem:
                    self.finish(as_status(problem))
                else:
                    if len(body) > LARGE_BYTES:
                        self.response.get_loop().run_in_executor(None, self.start, body)
                    else:
                        self.start(body)
                return await self.response
        except TimeoutError:
            return late(self.seconds)

    def decode(self, body: bytes) -> Call:
        return METHODS[self.api](self.find(self.target), body)

    def waiting(self) -> bool:
        return not self.response.done()

    def send(self, response: Response) -> None:
        if self.waiting():  # or else the loop may have ended
            self.response.get_loop().call_soon_threadsafe(self._resolve, response)

    def _resolve(self, response: Response) -> None:
        if self.waiting():
            self.response.set_result(response)

    async def _read(self) -> bytes:
        self.check_size(int(self.headers.get(b"content-length", 0)))
        inflater = zlib.decompressobj(GZIP) if b"gzip" in self.headers.get(b"content-encoding", b"") else None
        chunks, zipped, size, event = [], 0, 0, {"more_body": True}
        while event.get("more_body"):
            event = await self.receive()
            if event["type"] == "http.disconnect":
                raise StatusError(Code.CANCELLED, "the client went away")
            chunk: Any = event.get("body", b"")
            if inflater:
                self.check_size(zipped := zipped + len(chunk))
                try:
                    chunk = inflater.decompress(chunk, self.service.settings.max_request_bytes - size + 1)
                except zlib.error:
                    raise FeedError("the body is not gzip, as its Content-Encoding says") from None
            size = self.add_bytes(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


class RestApi:
    def __init__(self, service: Service, metrics_path: str | None) -> None:
        self.service, self.metrics_path = service, metrics_path
        self.headers = CORS if service.settings.rest_api_enable_cors_support else []

    async def __call__(
        self, scope: Event, receive: Receive, send: Callable[[Event], Awaitable[None]]
    ) -> None:
        status, kind = 200, JSON
        if scope["path"] == self.metrics_path and self.service.metrics:
            body, kind = self.service.metrics.page(), TEXT
        else:
            try:
                response = await self._route(scope, receive)
            except Error as error:
                response = as_status(error)
            if isinstance(response, StatusError):
                status, response = response.http_status, dump({"error": response.cause})
            body = response
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *self.headers]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _route(self, scope: Event, receive: Receive) -> Response:
        service, method, path = self.service, scope["method"], scope["raw_path"].decode("latin-1")
        if match := method in ROUTES and ROUTES[method].fullmatch(path):
            name, version, label, verb = match.groups()
            target = Target(unquote(name), int(version) if version else None, unquote(label or ""))
            if method == "POST":
                return await RestRequest(service, verb.lower(), target, scope, receive).answer()
            return dump(self._metadata(target) if verb else self._status(target))
        if path == LIVE or (path == READY and service.ready):
            return dump({})
        if path == READY:
            return StatusError(
                Code.UNAVAILABLE, "it is draining" if service.draining else "a model has no version"
            )
        if not path.lower().startswith("/v1/"):
            return StatusError(Code.NOT_FOUND, f"there is no route {path}")
        return (
            b""
            if method == "OPTIONS"
            else StatusError(Code.INVALID_ARGUMENT, f"Malformed request: {method} {path}")
        )

    def _status(self, target: Target) -> Any:
        entries = []
        for version in self.service.manager.statuses(target):
            code, text = (problem.code, problem.cause) if (problem := version.problem) else (Code.OK, "")
            status = {"error_code": code.name, "error_message": text}
            entries.append({"version": str(version.number), "state": version.state.name, "status": status})
        return {"model_version_status": entries}

    def _metadata(self, target: Target) -> Any:
        servable = self.service.manager.find(target)
        spec = {"name": servable.name, "signature_name": "", "version": str(servable.version)}
        signatures = {name: _signature(x.definition) for name, x in servable.signatures.items()}
        return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}


def _signature(data: bytes) -> Any:
    """As protobuf writes a SignatureDef in JSON, with the fields that have their default values."""
    signature, defaults = new("SignatureDef", data), new("SignatureDefaults", data).defaults
    return {
        "inputs": {key: _tensor_info(info) for key, info in signature.inputs.items()},
        "outputs": {key: _tensor_info(info) for key, info in signature.outputs.items()},
        "method_name": signature.method_name,
        "defaults": {key: MessageToDict(x, preserving_proto_field_name=True) for key, x in defaults.items()},
    }


def _tensor_info(info: Message) -> Any:
    fields = {"dtype": "DT_INVALID"} | MessageToDict(info, preserving_proto_field_name=True)
    if info.HasField("tensor_shape"):
        dims = [{"size": str(dim.size), "name": dim.name} for dim in info.tensor_shape.dim]
        fields["tensor_shape"] = {"dim": dims, "unknown_rank": info.tensor_shape.unknown_rank}
    return fields
