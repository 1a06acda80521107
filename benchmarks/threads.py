"""Sends a serving model's traffic to one session from several threads at once, and counts the answers.

    python threads.py [NAME]... [--clients 1 8] [--seconds 2]

The session has one thread for each request. Every answer is compared with the one that a lone client got.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np
import runtimes
from cases import served_models


def client(call, requests, end, number):
    answers = []
    for i in islice(cycle(range(len(requests))), number * 37, None):
        if time.perf_counter() > end:
            return answers
        answers.append((i, call(*requests[i])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["dcn_example"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    cases = {case.name: case for case in served_models()}
    for name in args.names:
        case = cases[name]
        call, requests = runtimes.tailrace(case.model, case.example), list(case.traffic())
        wanted, rates = [call(*request) for request in requests], []
        for clients in args.clients:
            work = partial(client, call, requests, time.perf_counter() + args.seconds)
            with ThreadPoolExecutor(clients) as pool:
                answers = [answer for some in pool.map(work, range(clients)) for answer in some]
            assert all(all(map(np.array_equal, got, wanted[i])) for i, got in answers)
            rates.append(len(answers) / args.seconds)
            print(
                f"{name:22} {clients:2} clients {rates[-1]:8.0f} a second {rates[-1] / rates[0]:5.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
