"""A load generator for `tailrace serve`, and a way to start one on loopback. serving.py uses both.

Closed load keeps a number of clients busy. Open load sends at a rate, whether or not answers come.
Either ends by itself after the given seconds.
"""

from __future__ import annotations

import asyncio
import base64
import itertools
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import uvloop
from clients import CLIENTS

from tailrace.graph.files.tensorflow.tensors import TensorReader
from tailrace.serve.messages import new
from tailrace.serve.tensor_protos import write_output

PATIENCE = 120  # seconds, for a server to start or stop and for any one answer

Feeds = dict[str, np.ndarray]


def grpc_body(feeds: Feeds, model: str = "default") -> bytes:
    request = new("PredictRequest")
    request.model_spec.name = model
    for key, x in feeds.items():
        write_output(x, request.inputs[key], as_content=True)
    return request.SerializeToString()


def rest_body(feeds: Feeds) -> bytes:
    inputs = {key: x.tolist() for key, x in feeds.items()}
    return orjson.dumps({"inputs": inputs}, default=lambda data: {"b64": base64.b64encode(data).decode()})


BODIES = {"grpc": grpc_body, "grpcio": grpc_body, "rest": rest_body}


def outputs(protocol: str, body: bytes) -> list[np.ndarray]:
    """In the order of their names."""
    if protocol != "rest":
        return [TensorReader().read(x) for _, x in sorted(new("PredictResponse", body).outputs.items())]
    given = orjson.loads(body)["outputs"]
    return [np.array(given[key]) for key in sorted(given)] if isinstance(given, dict) else [np.array(given)]


def free_ports() -> dict[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return {"grpc": a.getsockname()[1], "rest": b.getsockname()[1]}


class Server:
    """`tailrace serve` with these flags, or another `command` that takes the ports and says "serving"."""

    def __init__(self, *flags: object, command: Sequence[str] = (), **variables: str) -> None:
        self.ports, self._log = free_ports(), tempfile.NamedTemporaryFile()  # noqa: SIM115
        ports = f"--port={self.ports['grpc']}", f"--rest_api_port={self.ports['rest']}"
        arguments = [*(command or (sys.executable, "-m", "tailrace", "serve")), *ports, *map(str, flags)]
        self.process = subprocess.Popen(arguments, stderr=self._log, env=os.environ | variables)

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def wait_for(self, pattern: str) -> None:
        end = time.monotonic() + PATIENCE
        while not re.search(pattern, self.log):
            if self.process.poll() is not None or time.monotonic() > end:
                self.process.kill()
                raise SystemExit(f"the server never said {pattern!r}:\n{self.log[-2000:]}")
            time.sleep(0.02)

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def cpu_seconds(self) -> float:
        """Its workers' too."""
        pid = self.process.pid
        pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def __enter__(self) -> Server:
        self.wait_for("serving gRPC")
        return self

    def __exit__(self, *problem: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._log.close()


class Answer(NamedTuple):
    request: int  # its index among the bodies
    sent: float
    seconds: float
    status: str
    body: bytes


async def _load(
    protocol: str,
    port: int,
    bodies: list[bytes],
    clients: int,
    rate: float,
    first: int,
    span: tuple[float, float],
) -> list[Answer]:
    kind, (start, end) = CLIENTS[protocol], span
    connections = deque([await kind.connect(port) for _ in range(clients)])
    requests, turns = [*map(kind.framed, bodies)], itertools.count(first)
    answers, distinct, unanswered = [], {}, 0

    def send(client: Any) -> None:
        nonlocal unanswered
        index, sent = next(turns) % len(requests), time.monotonic()
        unanswered += 1

        def done(status: str, body: bytes) -> None:
            nonlocal unanswered
            unanswered, now = unanswered - 1, time.monotonic()
            answers.append(Answer(index, sent, now - sent, status, distinct.setdefault(body, body)))
            if not rate and now < end and client.free:
                send(client)

        client.send(requests[index], done)

    await asyncio.sleep(start - time.monotonic())
    async with asyncio.timeout(end - start + PATIENCE):
        for client in () if rate else connections:
            send(client)
        for count in range(int(rate * (end - start))):
            if (early := start + count / rate - time.monotonic()) > 0 or count % 16 == 0:
                await asyncio.sleep(max(0, early))
            client = next((x for x in connections if x.free), None) or await kind.connect(port)
            if client in connections:
                connections.remove(client)
            connections.append(client)
            send(client)
        await asyncio.sleep(end - time.monotonic())
        while unanswered:
            await asyncio.sleep(0.005)
    for client in connections:
        await client.close()
    return answers


def _process(*arguments: Any) -> list[Answer]:
    return uvloop.run(_load(*arguments))


def _process_id(_: int) -> int:
    time.sleep(0.05)
    return os.getpid()


class Generator:
    """Processes that send the load."""

    def __init__(self, processes: int = 1) -> None:
        self.processes = processes
        self.pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        started = set()
        while len(started) < processes:
            started.update(self.pool.map(_process_id, range(processes)))

    def drive(
        self,
        server: Server,
        protocol: str,
        bodies: list[bytes],
        seconds: float,
        clients: int,
        rate: float = 0,
    ) -> list[Answer]:
        """Closed load, or with a `rate` in requests a second, open load."""
        shares, start = min(self.processes, clients), time.monotonic() + 0.1
        common = (
            protocol,
            server.ports["rest" if protocol == "rest" else "grpc"],
            bodies,
            clients // shares,
            rate / shares,
        )
        futures = [
            self.pool.submit(_process, *common, share * len(bodies) // shares, (start, start + seconds))
            for share in range(shares)
        ]
        return [answer for future in futures for answer in future.result()]


def per_second(answers: list[Answer]) -> float:
    """Of those that succeeded."""
    took = max(x.sent + x.seconds for x in answers) - min(x.sent for x in answers)
    return sum(x.status == "OK" for x in answers) / took


def milliseconds(answers: list[Answer], percentile: float) -> float:
    return float(np.percentile([x.seconds for x in answers], percentile)) * 1e3
