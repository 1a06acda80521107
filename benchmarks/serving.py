"""Measures `tailrace serve` on loopback, on Linux. Every answer is checked.

    python serving.py MEASURE... [--seconds 2]

latency    one client, beside an empty round trip of the same body and the run itself
traffic    requests a second, beside the same server on TensorFlow's session (--tensorflow PYTHON)
reload     20 new versions under load, one of them broken
overload   ten times what it can take, under a memory cap
workers    --workers N beside one worker
batching   64 clients of one sentence each, with batching and without (--device gpu)

The first two need models with a traffic.npz, in --models. The others make their own, with random weights,
and so does latency with --names ranker. Latency is measured with grpcio's client. The load comes from the
lighter ones in clients.py, or with `--clients grpcio` from the real one.
"""

from __future__ import annotations

import argparse
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import seeded_models
from clients import CLIENTS, PREDICT, RestClient
from load import (
    BODIES,
    PATIENCE,
    Answer,
    Feeds,
    Generator,
    Server,
    grpc_body,
    milliseconds,
    outputs,
    per_second,
)

import tailrace as tr
from tailrace.serve.messages import new
from tailrace.system import usable_cores

PEERS = Path(__file__).with_name("serving_peers.py")
RELOADS, BROKEN = 20, 11
ROUNDS = 7
PROTOCOLS = "grpc", "rest"
WARM_UP_SECONDS = 0.2
MEMORY_CAP = 1 << 30


def runner(graph: tr.Graph, requests: list[Feeds], **options: object):
    call = tr.Session(graph, **options).function(
        [*requests[0]], [x for _, x in sorted(graph.outputs.items())]
    )
    return lambda feeds: call(*feeds.values())


def agree(got: list[np.ndarray], want: list[np.ndarray]) -> bool:
    """Ids may swap places where their scores tie within rounding."""
    return all(
        a.shape == b.shape
        and (np.allclose(a, b, 1e-3, 1e-4) if b.dtype.kind == "f" else np.mean(a.astype(b.dtype) != b) <= 0.1)
        for a, b in zip(got, want, strict=True)
    )


def checked(answers: list[Answer], protocol: str, expected: list) -> list[Answer]:
    for index, status, body in {(x.request, x.status, x.body) for x in answers}:
        if status != "OK" or not agree(outputs(protocol, body), expected[index]):
            raise SystemExit(
                f"request {index} by {protocol}: {'a wrong answer' if status == 'OK' else status}"
            )
    return answers


def recorded(folder: Path) -> list[Feeds]:
    requests: dict[str, Feeds] = {}
    with np.load(folder / "traffic.npz") as stored:
        for key, x in stored.items():
            number, _, name = key.partition("/")
            requests.setdefault(number, {})[name] = x.astype(object) if x.dtype.kind == "S" else x
    return list(requests.values())


def saved(graph: tr.Graph, folder: Path) -> Path:
    folder.mkdir()
    graph.save(folder / "model.pb")
    return folder


def blocking_client(server: Server, protocol: str):
    if protocol == "grpc":
        channel = grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}")
        return partial(lambda _, predict, body: predict(body), channel, channel.unary_unary(PREDICT))
    connection = socket.create_connection(("127.0.0.1", server.ports["rest"]), PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader = connection.makefile("rb")

    def send(body: bytes) -> bytes:
        connection.sendall(RestClient.HEAD % len(body) + body)
        head = b"".join(takewhile(bytes.strip, reader))
        return reader.read(int(head.partition(b"content-length:")[2].split()[0]))

    return send


def median_ms(call, items: list) -> float:
    times = [time.perf_counter()]
    for item in items:
        call(item)
        times.append(time.perf_counter())
    return np.median(np.diff(times)) * 1e3


def latency(args: argparse.Namespace, scratch: Path) -> None:
    """They take turns, and each one's quietest round counts. "Stock" is the empty trip by `grpc.server`."""
    print(
        f"{'median ms':34}", *(f"{x:>7}" for x in ("served", "run", "empty", "stock", "more", "than stock"))
    )
    empty = partial(Server, command=[sys.executable, str(PEERS)])
    for name in args.names or ("dlrm_tensors", "dcn_example"):
        if name == "ranker":
            folder = saved(seeded_models.ranker(0), scratch / name)
            varied = [seeded_models.candidates(rows, rows) for rows in range(1, 200, 2)]
        else:
            varied = recorded(folder := args.models / name)[:100]
        one = {key: x[:1] for key, x in varied[0].items()}
        run = runner(tr.load(folder), [one], threads=1)
        with ExitStack() as stack:
            servers = started(stack, [Server(folder, "--threads=1"), empty(), empty("--stock")])
            for (kind, requests), protocol in product(
                (("one row", [one] * 100), ("traffic", varied)), PROTOCOLS
            ):
                bodies = [*map(BODIES[protocol], requests)]
                served, *others = (blocking_client(server, protocol) for server in servers)
                assert all(agree(outputs(protocol, served(x)), run(y)) for x, y in zip(bodies, requests))
                sides = (served, bodies), (run, requests), *[(other, bodies) for other in others]
                times = np.min([[median_ms(*side) for side in sides] for _ in range(ROUNDS)], 0)
                figures = *times, *(times[0] - times[1] - times[2:])
                print(f"{f'{name}, {kind}, {protocol}':34}", *(f"{x:7.2f}" for x in figures), flush=True)


class Figures(NamedTuple):
    per_second: float
    median_ms: float
    cpu_ms: float  # the server's, for a request


def throughput(
    generator: Generator,
    server: Server,
    protocol: str,
    bodies: list[bytes],
    expected: list,
    seconds: float,
    clients: int,
) -> Figures:
    before = server.cpu_seconds()
    answers = generator.drive(server, protocol, bodies, seconds, clients)
    cpu_ms = (server.cpu_seconds() - before) / len(answers) * 1e3
    return Figures(per_second(checked(answers, protocol, expected)), milliseconds(answers, 50), cpu_ms)


def started(stack: ExitStack, servers: list[Server]) -> list[Server]:
    """They load side by side."""
    for server in servers:
        stack.push(server)
    return [server.__enter__() for server in servers]


def traffic(args: argparse.Namespace, scratch: Path) -> None:
    """TensorFlow has oneDNN on and off, and the faster counts. All warm up on a third of the requests."""
    names = args.names or sorted(path.parent.name for path in args.models.glob("*/traffic.npz"))
    config, protocol, leads = scratch / "models.config", args.clients[0], []
    for name in names:
        (scratch / name).mkdir()
        (scratch / name / "1").symlink_to((args.models / name).resolve())
    listed = [{"name": name, "base_path": str(scratch / name)} for name in names]
    config.write_text(str(type(new("ModelServerConfig"))(model_config_list={"config": listed})))
    flags = f"--model_config_file={config}", "--threads=1"
    peer = partial(
        Server,
        *(*flags, f"--plugin={PEERS}", "--enable_model_warmup=false"),
        command=[args.tensorflow, "-m", "tailrace", "serve"],
    )
    with ExitStack() as stack:
        servers = started(stack, [Server(*flags), *[peer(TF_ENABLE_ONEDNN_OPTS=on) for on in "01"]])
        generator = Generator()
        print(f"{'requests/s by gRPC':22}{'tailrace':>10}{'TensorFlow':>12}{'lead':>7}   CPU ms each")
        for name in names:
            requests = recorded(args.models / name)
            expected = [*map(runner(tr.load(args.models / name), requests, threads=1), requests)]
            bodies, figures = [grpc_body(feeds, name) for feeds in requests], []
            for server in servers:
                list(map(blocking_client(server, "grpc"), bodies[: len(bodies) // 3]))
                figures.append(throughput(generator, server, protocol, bodies, expected, args.seconds, 8))
            ours, theirs = figures[0], max(figures[1:])
            leads.append(ours.per_second / theirs.per_second)
            rates = f"{ours.per_second:10.0f}{theirs.per_second:12.0f}{leads[-1]:6.2f}x"
            print(f"{name:22}{rates}   {ours.cpu_ms:.2f} / {theirs.cpu_ms:.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(leads):.2f}x")


def reload(args: argparse.Namespace, scratch: Path) -> None:
    """Odd and even versions have different weights, so an answer shows which it came from."""
    requests = [seeded_models.candidates(rows, rows) for rows in (1, 10, 50, 100)]
    graphs, generator = [seeded_models.ranker(seed) for seed in (0, 1)], Generator()
    expected = [[*map(runner(graph, requests), requests)] for graph in graphs]
    files = [
        (saved(graph, scratch / f"model{i}") / "model.pb").read_bytes() for i, graph in enumerate(graphs)
    ]
    bodies, memory = [*map(BODIES["grpc"], requests)], []

    def publish(number: int) -> None:
        (draft := scratch / "draft").mkdir()
        (draft / "model.pb").write_bytes(files[number % 2][: 100_000 if number == BROKEN else None])
        draft.rename(scratch / str(number))

    publish(1)
    with Server(scratch, "--file_system_poll_wait_seconds=0.1") as server, ThreadPoolExecutor() as pool:
        drive = partial(generator.drive, server, "grpc", bodies, clients=4)
        drive(1)
        calm, start = drive(args.seconds), time.monotonic()
        running = pool.submit(drive, RELOADS * args.pause + 1)
        for number in range(2, RELOADS + 2):
            publish(number)
            old = number - 1 - (number - 1 == BROKEN)
            server.wait_for(
                f"failed to load version {number} " if number == BROKEN else f"unloaded version {old} "
            )
            time.sleep(max(0.1, start + (number - 1) * args.pause - time.monotonic()))
            memory.append(server.megabytes())
        answers = running.result()
        calm += drive(args.seconds)
    failed = sum(x.status != "OK" for x in answers)
    distinct = {(x.request, x.body) for x in answers if x.status == "OK"}
    versions = {item: new("PredictResponse", item[1]).model_spec.version.value for item in distinct}
    wrong = sum(not agree(outputs("grpc", body), expected[n % 2][i]) for (i, body), n in versions.items())
    print(f"{len(answers):,} requests, {failed} failed, {wrong} wrong, {len({*versions.values()})} versions")
    for percentile in (50, 99):
        during, usual = milliseconds(answers, percentile), milliseconds(calm, percentile)
        print(f"p{percentile}: {during:.2f} ms, against {usual:.2f} without reloads: {during / usual:.2f}x")
    print("MB after each:", *(f"{size:.0f}" for size in memory))


def overload(args: argparse.Namespace, scratch: Path) -> None:
    graph, generator = seeded_models.encoder(), Generator()
    requests = [seeded_models.sentence(seed) for seed in range(16)]
    expected, folder = [*map(runner(graph, requests), requests)], saved(graph, scratch / "encoder")
    with Server(folder, "--max_queued_requests=64") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        for protocol in args.clients:
            bodies = [*map(BODIES[protocol], requests)]
            generator.drive(server, protocol, bodies, WARM_UP_SECONDS, 4)
            measure = partial(throughput, generator, server, protocol, bodies, expected, args.seconds / 2, 4)
            before, size = measure().per_second, server.megabytes()
            with ThreadPoolExecutor() as pool:
                flood = pool.submit(generator.drive, server, protocol, bodies, args.seconds, 4, 10 * before)
                peak = size
                while not flood.done():
                    peak = max(peak, server.megabytes())
                    time.sleep(0.05)
            answers, after = flood.result(), measure().per_second
            checked([x for x in answers if x.status == "OK"], protocol, expected)
            shed = [x for x in answers if x.status != "OK"]
            offered, kinds = (
                len(answers) / np.ptp([x.sent for x in answers]),
                dict(Counter(x.status for x in shed)),
            )
            print(f"{protocol}: {before:.0f}/s before, and {after:.0f}/s after")
            print(f"  offered {offered:.0f}/s, it answered {per_second(answers):.0f}/s and shed {kinds}")
            print(f"  shed in {milliseconds(shed, 50):.1f} ms (p99 {milliseconds(shed, 99):.0f})")
            print(f"  {size:.0f} MB before, and {peak:.0f} at most", flush=True)


def compare(
    args: argparse.Namespace,
    folder: Path,
    loads: dict[str, list[Feeds]],
    sides: dict[str, list[str]],
    clients: int,
    sizes: tuple[int, ...] = (),
) -> None:
    """Each side is the server's flags. It is first sent a request repeated to each of the `sizes`."""
    some, common = next(iter(loads.values())), (folder, f"--grpc_timeout_in_ms={PATIENCE * 1000}")
    with ExitStack() as stack:
        servers = started(stack, [Server(*common, *flags) for flags in sides.values()])
        run, generator = runner(tr.load(folder), some), Generator(args.processes)
        for server, size in product(servers, sizes):
            blocking_client(server, "grpc")(grpc_body({key: x.repeat(size, 0) for key, x in some[0].items()}))
        for (load, requests), protocol in product(loads.items(), args.clients):
            bodies, expected, rates = [*map(BODIES[protocol], requests)], [*map(run, requests)], []
            for side, server in zip(sides, servers):
                generator.drive(server, protocol, bodies, WARM_UP_SECONDS, clients)
                rate, median, cpu = throughput(
                    generator, server, protocol, bodies, expected, args.seconds, clients
                )
                rates.append(rate)
                print(
                    f"{load:16}{protocol:7}{side:14}{rate:7.0f}/s{rate / rates[0]:6.2f}x"
                    f"  median {median:.1f} ms, CPU {cpu:.2f} ms, {rate * cpu / 1e3:.1f} cores",
                    flush=True,
                )


def workers(args: argparse.Namespace, scratch: Path) -> None:
    loads = {f"{n} candidates": [seeded_models.candidates(n, seed) for seed in range(16)] for n in (10, 100)}
    sides = {f"{n} worker(s)": [f"--workers={n}", "--threads=1"] for n in (1, args.workers)}
    compare(args, saved(seeded_models.ranker(0), scratch / "ranker"), loads, sides, 16 * args.workers)


def batching(args: argparse.Namespace, scratch: Path) -> None:
    file, device, sizes = scratch / "batching.config", f"--device={args.device}", (8, 16, 32)
    file.write_text(
        "max_batch_size { value: 32 } batch_timeout_micros { value: 2000 } num_batch_threads { value: 1 }"
        f" allowed_batch_sizes: {list(sizes)}"
    )
    sides = {
        "no batching": [device],
        "batching": [device, "--enable_batching", f"--batching_parameters_file={file}"],
    }
    loads = {"one sentence": [*map(seeded_models.sentence, range(16))]}
    compare(args, saved(seeded_models.encoder(), scratch / "encoder"), loads, sides, 64, sizes)


def main() -> None:
    measures = {
        measure.__name__: measure for measure in (latency, traffic, reload, overload, workers, batching)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="+", choices=measures, metavar="MEASURE")
    parser.add_argument("--seconds", type=float, default=2, help="of load, for each figure")
    parser.add_argument("--models", type=Path, metavar="DIR", default=Path.home() / ".cache/tailrace-serving")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="of some of those")
    parser.add_argument("--tensorflow", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--pause", type=float, default=1, help="seconds between reloads")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument(
        "--processes",
        type=int,
        default=max(1, usable_cores() // 4),
        help="that send the load, for workers and batching",
    )
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=PROTOCOLS)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for name in args.measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](args, Path(scratch))


if __name__ == "__main__":
    main()
