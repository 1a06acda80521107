"""Status codes, and the error that carries one to a client."""

from __future__ import annotations

from enum import IntEnum

from tailrace.registry import errors
from tailrace.registry.errors import Error

MESSAGE_LENGTH = 1024  # characters; gRPC sends a status in a header, and clients limit those


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15


HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 503,
}
# An error has the code of the first of these that it is.
CODES: dict[type[BaseException], Code] = {
    errors.Timeout: Code.DEADLINE_EXCEEDED,
    errors.LimitError: Code.RESOURCE_EXHAUSTED,
    MemoryError: Code.RESOURCE_EXHAUSTED,
    errors.UnsupportedOpError: Code.UNIMPLEMENTED,
    errors.FileError: Code.DATA_LOSS,
    errors.DeviceError: Code.INTERNAL,
    Error: Code.INVALID_ARGUMENT,
    BaseException: Code.INTERNAL,
}


class StatusError(Error):
    """Why a request is not answered. Any other `Error` that a request causes is an invalid argument."""

    def __init__(self, code: Code, cause: str, http_status: int | None = None) -> None:
        cause = cause if len(cause) <= MESSAGE_LENGTH else cause[:MESSAGE_LENGTH] + "..."
        super().__init__(cause.encode(errors="backslashreplace").decode())
        self.code, self.http_status = code, http_status or HTTP_STATUS.get(code, 500)


Response = bytes | StatusError


def late(seconds: float, what: str = "finish", http_status: int | None = None) -> StatusError:
    return StatusError(
        Code.DEADLINE_EXCEEDED, f"the request did not {what} within {seconds:.3g} s", http_status
    )


def as_status(problem: BaseException) -> StatusError:
    """It has no traceback, which would keep a request and its model in memory."""
    if isinstance(problem, StatusError):
        return StatusError(problem.code, problem.cause, problem.http_status)
    code = next(code for kind, code in CODES.items() if isinstance(problem, kind))
    text = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
    return StatusError(code, text)
