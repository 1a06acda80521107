"""Every failure that a graph, a file or a feed can cause."""

from __future__ import annotations


class Error(Exception):
    """The first line states the cause. Labelled lines below it say where it happened."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.node: str | None = None
        self.details: list[tuple[str, str]] = []

    def copy(self) -> Error:
        """A fresh one to raise, without the traceback of an earlier time."""
        copy = type(self)(self.cause)
        copy.node, copy.details = self.node, list(self.details)
        return copy

    def __str__(self) -> str:
        width = max((len(label) for label, _ in self.details), default=0)
        return "\n".join([self.cause, *(f"  {label:{width}}  {text}" for label, text in self.details)])


class ShapeError(Error):
    """An op cannot take these shapes, dtypes or attributes."""


class UnsupportedOpError(Error):
    """An op that has to run has no kernel."""


class FileError(Error):
    """A file is missing, damaged, unwritable or of another format."""


class FeedError(Error):
    """A feed or a fetch is missing, unknown, or does not fit its tensor."""


class DeviceError(Error):
    """The device is absent or has failed."""


class LimitError(Error):
    """Memory, or a stated limit on the size of a graph, would be exceeded."""


class Timeout(Error):
    """A run outlasted its `timeout`."""


class RegistrationError(Error):
    """An op or a kernel is declared wrongly, or twice."""
