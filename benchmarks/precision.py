"""Times whole models on the CPU at each precision, and says what each costs in accuracy.

    python precision.py [NAME...] [--precision bfloat16 ...] [--threads N] [--seeded] [--torch]

Fetch the models first with models/get.py. They get random weights with --seeded, or if theirs are missing.
The sides take turns, and a figure is the median call, with the best in brackets. Accuracy is against float32:
the least cosine of any token's vector, or whether the top classes or the generated tokens are the same.

--torch adds minilm in PyTorch at bfloat16, from transformers with random weights and fused attention, both
as it is and with its weights packed. It gets a process of its own, whose allocator keeps its memory.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from seeded_models import WEIGHTS_FILE, Feeds, load_seeded

import tailrace as tr

CORPUS = Path(__file__).parent / "models"
FETCHES = {
    "minilm": ["last_hidden_state", "pooler_output"],
    "resnet50": ["classes"],
    "distilgpt2_greedy": ["sequences"],
}
TEXTS = 32, 128  # minilm's batch, and its tokens
CALLS_A_TURN = 3
PAUSE = 0.02  # seconds after a turn, in which its threads stop spinning
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(4 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 30)}

Turn = Callable[[], list[float]]


def read_feeds(name: str) -> Feeds:
    with np.load(CORPUS / name / "feeds.npz") as stored:
        feeds = dict(stored)
    if name == "minilm":  # the corpus's sentences, end to end
        return {feed: np.resize(x[feeds["attention_mask"] == 1], TEXTS) for feed, x in feeds.items()}
    return feeds


def timed(call: Callable[[], Any]) -> list[float]:
    seconds = []
    for _ in range(CALLS_A_TURN):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def accuracy(name: str, got: np.ndarray, want: np.ndarray) -> str:
    if name == "minilm":
        cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
        return f"cosine {cosines.min():.6f}"
    if name == "resnet50":
        return f"{(got[:, 0] == want[:, 0]).sum()} of {len(got)} top classes"
    return f"{(got == want).sum()} of {got.size} tokens"


def serve_torch(pipe: Any, threads: int | None) -> None:
    """Says which forms of the model it has, then takes a turn for each name that it is sent."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.set_num_threads(threads or torch.get_num_threads())
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = transformers.BertModel(config).eval().bfloat16()
    feeds = {feed: torch.from_numpy(x).long() for feed, x in read_feeds("minilm").items()}
    feeds["attention_mask"] = feeds["attention_mask"][:, None, None, :].bool()  # which is then used as it is
    forms = {"torch": model}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        forms["torch, packed"] = packed(torch, model)
    for form in forms.values():
        timed(partial(form, **feeds))
    pipe.send(list(forms))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(timed(partial(forms[pipe.recv()], **feeds)))


def packed(torch: Any, model: Any) -> Any:
    """A copy whose dense layers have oneDNN's layout and its fused GELU, as under torch.compile."""

    class Linear(torch.nn.Module):
        def __init__(self, dense: Any, activation: str) -> None:
            super().__init__()
            self.weight = torch.ops.mkldnn._reorder_linear_weight(dense.weight.detach(), TEXTS[0] * TEXTS[1])
            self.bias, self.activation = dense.bias.detach(), activation

        def forward(self, x: Any) -> Any:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, self.activation, [], "none")

    model = copy.deepcopy(model)
    for path, parent in list(model.named_modules()):
        if widens := path.endswith("intermediate"):
            parent.intermediate_act_fn = torch.nn.Identity()
        for name, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Linear(child, "gelu" if widens else "none"))
    return model


def start_torch(threads: int | None) -> Callable[[], dict[str, Turn]]:
    """It gets ready in the background. The result waits for that, and gives its sides."""
    os.environ.update(KEEP_MEMORY)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=serve_torch, args=(theirs, threads), daemon=True
    ).start()

    def turn(form: str) -> list[float]:
        ours.send(form)
        return ours.recv()

    return lambda: {form: partial(turn, form) for form in ours.recv()}


def prepare(name: str, args: argparse.Namespace) -> tuple[dict[str, Turn], dict[str, str]]:
    """The sides, and what to say of each."""
    folder, feeds = args.models.expanduser() / name, read_feeds(name)
    real = not args.seeded and (folder / WEIGHTS_FILE).exists()
    graph = tr.load(folder, signature="serving_default") if real else load_seeded(folder)
    calls = {
        precision: partial(
            tr.Session(graph, threads=args.threads, precision=precision).run, FETCHES[name], feeds
        )
        for precision in ("float32", *args.precision)
    }
    results = {precision: call()[0] for precision, call in calls.items()}
    notes = {
        precision: accuracy(name, results[precision], results["float32"]) for precision in args.precision
    }
    notes["float32"] = "" if real else "seeded weights"
    return {precision: partial(timed, call) for precision, call in calls.items()}, notes


def race(name: str, sides: dict[str, Turn], notes: dict[str, str], turns: int) -> None:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(turns):
        for side, turn in sides.items():
            seconds[side] += turn()
            time.sleep(PAUSE)
    for side, times in seconds.items():
        median, usual = statistics.median(times), statistics.median(seconds["float32"])
        figures = f"{median * 1e3:8.1f} ms ({min(times) * 1e3:7.1f}) {usual / median:5.2f}x"
        print(f"{name:18} {side:14} {figures}  {notes.get(side, '')}", flush=True)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(FETCHES)}")
    parser.add_argument("--models", type=Path, metavar="DIR", default="~/.cache/tailrace-models")
    parser.add_argument(
        "--precision", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"]
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--turns", type=int, default=3, help=f"of {CALLS_A_TURN} calls each")
    parser.add_argument("--seeded", action="store_true")
    parser.add_argument("--torch", action="store_true")
    return parser.parse_args(arguments)


def main() -> None:
    args = parse()
    peers = start_torch(args.threads) if args.torch else dict
    for name in args.names or FETCHES:
        sides, notes = prepare(name, args)
        race(name, sides | (peers() if name == "minilm" else {}), notes, args.turns)


if __name__ == "__main__":
    main()
