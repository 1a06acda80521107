"""How `tailrace batch` scales with one-thread workers on a compute-bound model, and its memory with the job.

    python batch.py [--workers 1 2] [--shards 16] [--rows 4096] [--layers 40]

Every cluster gets the same job, once it has started and has run a small one.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from distributed import LocalCluster

import tailrace as tr

WIDTH = 512


def write_model(path: Path, layers: int) -> None:
    """One matrix, used again and again, so that the work is arithmetic and not memory traffic."""
    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, WIDTH], name="x")
        _, x = tr.while_loop(lambda i, _: i < layers, lambda i, h: (i + 1, tr.tanh(h @ weights)), [0, x])
        tr.top_k(x, 5, name="best")
    graph.save(path)


def job(model: Path, shards: list[Path], cluster: LocalCluster) -> tuple[float, int, int]:
    """Its seconds, and the peak megabytes of the client and of a worker."""
    with tempfile.TemporaryDirectory() as out:
        options = f"-o best --scheduler {cluster.scheduler_address} --threads 1 --batch-size 256 --json"
        command = [sys.executable, "-m", "tailrace", "batch", model, *shards, "--out", out, *options.split()]
        client, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
        while client.poll() is None:
            peak = max(peak, client.memory_info().rss)
            time.sleep(0.1)
        report = json.load(client.stdout)
    assert report["done"] == len(shards), report
    return report["seconds"], peak >> 20, report["worker_memory"] >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--rows", type=int, default=4096, help="in a shard")
    parser.add_argument("--layers", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shards = [Path(folder, f"{number}.npz") for number in range(10 * args.shards)]
        np.savez(shards[0], x=np.random.default_rng(1).standard_normal((args.rows, WIDTH), np.float32))
        for shard in shards[1:]:
            shard.hardlink_to(shards[0])
        write_model(light := Path(folder, "light.pb"), 1)
        write_model(heavy := Path(folder, "heavy.pb"), args.layers)
        first = None
        for workers in args.workers:
            start, private = time.perf_counter(), "127.0.0.1:0"
            with LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=private) as cluster:
                starting = time.perf_counter() - start
                job(light, shards[: args.shards], cluster)
                seconds, _, _ = job(heavy, shards[: args.shards], cluster)
                first = first or seconds
                gain = first / seconds
                print(f"{workers} workers: {seconds:.1f} s, {gain:.2f}x; {starting:.1f} s to start")
                for count in (args.shards, len(shards)) if workers == args.workers[-1] else ():
                    _, client, worker = job(light, shards[:count], cluster)
                    print(f"{count} shards: client {client} MB, worker {worker} MB", flush=True)


if __name__ == "__main__":
    main()
