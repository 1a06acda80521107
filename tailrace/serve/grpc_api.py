"""The gRPC API: PredictionService, ModelService and the standard health service."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tailrace.registry.errors import FeedError, FileError
from tailrace.serve.config import listed_models
from tailrace.serve.grpc_server import Rpc
from tailrace.serve.inference import Call
from tailrace.serve.manager import Target
from tailrace.serve.messages import Message, new
from tailrace.serve.proto_requests import METHODS, parse, write_model_spec
from tailrace.serve.service import Request, Service
from tailrace.serve.status import Code, Response, StatusError, as_status

PREDICTION, MODEL = "tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"
HEALTH = "grpc.health.v1.Health"
CHECKED_SERVICES = ("", PREDICTION, MODEL, "PredictionService", "ModelService")
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3
SIGNATURES = "signature_def"  # the one kind of metadata


def target_of(request: Message) -> Target:
    spec = request.model_spec
    return Target(spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label)


class GrpcRequest(Request):
    entrypoint = "GRPC"

    def __init__(self, service: Service, api: str, rpc: Rpc) -> None:
        super().__init__(service, api, rpc.seconds)
        self.rpc = rpc

    def answer(self) -> None:
        try:
            self.admit()
        except StatusError as error:
            self.finish(as_status(error))
        else:
            self.rpc.read(self.start, self.finish)

    def waiting(self) -> bool:
        return self.rpc.open

    def send(self, response: Response) -> None:
        self.rpc.finish(response)

    def decode(self, body: bytes) -> Call:
        self.add_bytes(len(body))
        method = METHODS[self.api]
        naming = request = parse(method.request, body)
        if self.api == "MultiInference":
            naming = request.tasks[0] if request.tasks else new("InferenceTask")
        return method.call(self.find(target_of(naming)), request)


class GrpcApi:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._watchers: dict[Rpc, tuple[Message, Message | None]] = {}  # what each asked, and was last told
        self._reloader = ThreadPoolExecutor(1, "reload")

        def unary(kind: str, answer: Callable[[Message], Message]) -> Callable[[Rpc], None]:
            return lambda rpc: rpc.read(partial(_answer, rpc, kind, answer), rpc.finish)

        handlers: dict[str, Callable[[Rpc], None]] = {
            **{f"/{PREDICTION}/{api}": partial(self._infer, api) for api in METHODS},
            f"/{PREDICTION}/GetModelMetadata": unary("GetModelMetadataRequest", self._metadata),
            f"/{MODEL}/GetModelStatus": unary("GetModelStatusRequest", self._status),
            f"/{MODEL}/HandleReloadConfigRequest": self._queue_reload,
            f"/{HEALTH}/Check": unary("HealthCheckRequest", self._check),
            f"/{HEALTH}/Watch": lambda rpc: rpc.read(partial(self._watch, rpc), rpc.finish),
        }
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}

    def accept(self, rpc: Rpc) -> None:
        if handler := self._handlers.get(rpc.method):
            handler(rpc)
        else:
            rpc.finish(StatusError(Code.UNIMPLEMENTED, f"there is no method {rpc.method.decode('latin-1')}"))

    def _infer(self, api: str, rpc: Rpc) -> None:
        GrpcRequest(self.service, api, rpc).answer()

    def _metadata(self, request: Message) -> Message:
        if set(request.metadata_field) != {SIGNATURES}:
            raise FeedError(f'metadata_field must be "{SIGNATURES}"')
        servable = self.service.manager.find(target_of(request))
        response, signatures = new("GetModelMetadataResponse"), new("SignatureDefMap")
        write_model_spec(servable, "", response.model_spec)
        signatures.signature_def.update({name: x.definition for name, x in servable.signatures.items()})
        packed = response.metadata[SIGNATURES]
        packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
        packed.value = signatures.SerializeToString()
        return response

    def _status(self, request: Message) -> Message:
        response = new("GetModelStatusResponse")
        for version in self.service.manager.statuses(target_of(request)):
            entry = response.model_version_status.add(version=version.number, state=version.state, status={})
            if problem := version.problem:
                entry.status.error_code, entry.status.error_message = problem.code, problem.cause
        return response

    def _queue_reload(self, rpc: Rpc) -> None:
        """It lasts as long as the models take to load, so it has a thread of its own."""
        if self.service.settings.allow_config_reload:
            rpc.deadline = math.inf
            reload = partial(_answer, rpc, "ReloadConfigRequest", self._reload)
            rpc.read(lambda body: self._reloader.submit(reload, body), rpc.finish)
        else:
            rpc.finish(
                StatusError(Code.PERMISSION_DENIED, "the server was started without --allow_config_reload")
            )

    def _reload(self, request: Message) -> Message:
        try:
            models = listed_models(request.config)
        except FileError as error:
            raise FeedError(f"the config is refused: {error}") from None
        if shortfalls := self.service.manager.update(models):
            raise StatusError(Code.FAILED_PRECONDITION, "; ".join(shortfalls))
        response = new("ReloadConfigResponse")
        response.status.SetInParent()
        return response

    def _health(self, request: Message) -> Message:
        response, known = new("HealthCheckResponse"), request.service in CHECKED_SERVICES
        response.status = (SERVING if self.service.ready else NOT_SERVING) if known else SERVICE_UNKNOWN
        return response

    def _check(self, request: Message) -> Message:
        if request.service not in CHECKED_SERVICES:
            raise StatusError(Code.NOT_FOUND, f'there is no service "{request.service}"')
        return self._health(request)

    def _watch(self, rpc: Rpc, body: bytes) -> None:
        try:
            self._watchers[rpc], rpc.deadline = (parse("HealthCheckRequest", body), None), math.inf
        except Exception as problem:
            rpc.finish(as_status(problem))

    def tell_watchers(self) -> None:
        """Of any change in health. Their calls end with a drain, which would otherwise wait for them."""
        draining = self.service.draining
        for rpc, (request, told) in self._watchers.copy().items():
            if not rpc.open:
                del self._watchers[rpc]
            elif rpc.writing:
                continue
            elif (health := self._health(request)) != told:
                self._watchers[rpc] = request, health
                rpc.write(health.SerializeToString())
            elif draining:
                del self._watchers[rpc]
                rpc.finish()


def _answer(rpc: Rpc, kind: str, answer: Callable[[Message], Message], body: bytes) -> None:
    try:
        rpc.finish(answer(parse(kind, body)).SerializeToString())
    except Exception as problem:
        rpc.finish(as_status(problem))
