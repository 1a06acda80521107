"""Warm-up: has a new version plan and compile before its first request, and not during it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import google_crc32c

from tailrace.graph.files.access import about, opened
from tailrace.graph.files.tensorflow.signatures import DEFAULT_SIGNATURE
from tailrace.graph.files.tensorflow.table import masked
from tailrace.registry import Error
from tailrace.registry.errors import FeedError, FileError, ShapeError
from tailrace.serve.messages import new
from tailrace.serve.proto_requests import METHODS
from tailrace.serve.samples import blank
from tailrace.serve.servable import Servable

RECORDS = os.path.join("assets.extra", "tf_serving_warmup_requests")
MAX_RECORDS = 1000


def warm_up(servable: Servable, folder: str, predecessors: list[Servable]) -> None:
    """The model's own records are run. Other requests are only planned, so they leave its state alone."""
    if os.path.exists(path := os.path.join(folder, RECORDS)):
        with opened(path) as file, about(path):
            for index, record in enumerate(read_records(file.read())):
                if index == MAX_RECORDS:
                    raise FileError(f"it has more than {MAX_RECORDS} records")
                with about(f"record {index}"):
                    _replay(servable, record)
    for aliases, feeds in [sample for old in predecessors for sample in old.samples]:
        with contextlib.suppress(KeyError, FeedError, ShapeError):  # the signatures may have changed
            servable.session.warm_up(*servable.arguments(aliases, feeds))
            servable.samples.add(aliases, feeds)
    if not any(servable.samples) and (signature := servable.signatures.get(DEFAULT_SIGNATURE)):
        feeds = [blank(x.dtype, [n or 1 for n in x.shape or ()]) for x in signature.inputs.values()]
        with contextlib.suppress(Error):  # the model may have no use for these
            servable.session.warm_up(*servable.arguments(signature.aliases, feeds))


def _replay(servable: Servable, record: bytes) -> None:
    log, settings = new("PredictionLog", record), servable.settings
    method = next((method for method in METHODS.values() if log.HasField(method.logged_as)), None)
    if method is None:
        raise FileError(f"it is a request for none of {', '.join(METHODS)}")
    call = method.call(servable, new(method.request, getattr(log, method.logged_as).request))
    for _ in range(max(1, settings.num_request_iterations_for_warmup)):
        call.respond(servable.run(call.aliases, call.feeds, None))


def read_records(data: bytes) -> Iterator[bytes]:
    """A TFRecord file: each record's length and then its bytes, and after each of those a checksum."""
    position = 0

    def checked(size: int) -> bytes:
        nonlocal position
        part, position = data[position : position + size], position + size + 4
        if data[position - 4 : position] != masked(google_crc32c.value(part)).to_bytes(4, "little"):
            raise FileError("it is truncated or damaged, or is not an uncompressed TFRecord file")
        return part

    while position < len(data):
        yield checked(int.from_bytes(checked(8), "little"))
