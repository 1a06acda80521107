"""Times a sentence encoder on the GPU with a new shape on each request, beside PyTorch.

    python gpu_traffic.py [--requests N] [--precision float16]

The model has all-MiniLM-L6-v2's architecture and random weights, which both sides share. Batches are from
1 to 32 and lengths from 4 to 256. A request goes from NumPy to NumPy, and each result is checked against
PyTorch's. Each side first serves other requests of the same kind, and tailrace plans the whole range.
PyTorch runs eagerly, and under torch.compile with dynamic shapes. The lead is over the quicker of the two.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import tailrace as tr

WORDS, PLACES, WIDTH, HEADS, LAYERS = 30_522, 512, 384, 12, 6
BATCHES, LENGTHS = range(1, 33), range(4, 257)
TOLERANCE = {"float32": 1e-4, "tf32": 2e-2, "float16": 2e-2}  # of the difference's norm, over the result's
REPEATS = 12

Request = tuple[np.ndarray, np.ndarray]  # ids, and a mask
Encode = Callable[[np.ndarray, np.ndarray], np.ndarray]


def encoder(weights: dict[str, np.ndarray]) -> tr.Graph:
    """BERT, from weights under the names that transformers gives them, to the mean of the tokens' vectors."""

    def dense(x: tr.Tensor, name: str) -> tr.Tensor:
        return tr.matmul(x, np.ascontiguousarray(weights[f"{name}.weight"].T)) + weights[f"{name}.bias"]

    def normalized(x: tr.Tensor, name: str) -> tr.Tensor:
        centred = x - tr.reduce_mean(x, -1, keepdims=True)
        unit = centred * tr.rsqrt(tr.reduce_mean(tr.square(centred), -1, keepdims=True) + 1e-12)
        return unit * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    with tr.Graph() as graph:
        ids = tr.placeholder("int32", [None, None], name="ids")
        mask = tr.cast(tr.placeholder("int32", [None, None], name="mask"), "float32")
        batch, length = tr.shape(ids)[0], tr.shape(ids)[1]
        words, places, kinds = (
            weights[f"embeddings.{table}_embeddings.weight"] for table in ("word", "position", "token_type")
        )
        x = tr.gather(words, ids) + kinds[0] + tr.gather(places, tr.range(length))
        x = tr.reshape(normalized(x, "embeddings"), [-1, WIDTH])
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            q, k, v = (dense(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
            q, k, v = (
                tr.transpose(tr.reshape(y, [batch, length, HEADS, -1]), [0, 2, 1, 3]) for y in (q, k, v)
            )
            scores = tr.matmul(q, k, transpose_b=True) / (WIDTH // HEADS) ** 0.5
            shares = tr.softmax(scores + (mask[:, None, None, :] - 1) * 1e4)
            mixed = tr.reshape(tr.transpose(tr.matmul(shares, v), [0, 2, 1, 3]), [-1, WIDTH])
            x = normalized(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            inner = tr.gelu(dense(x, f"{layer}.intermediate.dense"))
            x = normalized(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
        total = tr.reduce_sum(tr.reshape(x, [batch, length, WIDTH]) * mask[:, :, None], 1)
        tr.divide(total, tr.reduce_sum(mask, 1, keepdims=True), name="embedding")
    return graph


def torch_encoders(precision: str) -> tuple[dict[str, Encode], dict[str, np.ndarray]]:
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN takes some 60 ms to plan each new shape
    config = transformers.BertConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS, intermediate_size=4 * WIDTH)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    for parameter in model.parameters():  # biases start at 0 and gains at 1, which would hide mistakes
        parameter += torch.randn_like(parameter) / 30
    weights = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    model.to("cuda", getattr(torch, precision, torch.float32))

    def embed(ids: Any, mask: Any) -> Any:
        # A mask that is already 4-D is used as it is, with no look at it from the host.
        tokens = model(ids, attention_mask=mask[:, None, None, :].bool()).last_hidden_state
        return (tokens.float() * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)

    def encode(embed: Any, *request: Any) -> np.ndarray:
        return embed(*(torch.from_numpy(x).cuda() for x in request)).cpu().numpy()

    forms = {"PyTorch": embed, "compiled": torch.compile(embed, dynamic=True)}
    return {name: partial(encode, form) for name, form in forms.items()}, weights


def traffic(count: int) -> list[Request]:
    """No two have the same shape."""
    rng, requests = np.random.default_rng(0), []
    for number in rng.choice(len(BATCHES) * len(LENGTHS), count, replace=False):
        batch, length = BATCHES[number % len(BATCHES)], LENGTHS[number // len(BATCHES)]
        mask = (np.arange(length) < rng.integers(2, length + 1, (batch, 1))).astype(np.int32)
        requests.append((rng.integers(WORDS, size=mask.shape, dtype=np.int32) * mask, mask))
    return requests


def served(encode: Encode, requests: Sequence[Request]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Milliseconds, and results."""
    times, results = [], []
    for request in requests:
        start = time.perf_counter()
        results.append(encode(*request))
        times.append(time.perf_counter() - start)
    return np.array(times) * 1e3, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--precision", choices=TOLERANCE, default="float32")
    args = parser.parse_args()

    peers, weights = torch_encoders(args.precision)
    session, start = tr.Session(encoder(weights), "gpu", precision=args.precision), time.perf_counter()
    session.warm_up("embedding", shapes=dict.fromkeys(("ids", "mask"), (BATCHES, LENGTHS)))
    print(f"warm_up took {time.perf_counter() - start:.1f} s")

    def ours(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return session.run("embedding", {"ids": ids, "mask": mask})

    requests, times, results = traffic(3 * args.requests), {}, {}
    earlier, timed, repeated = (requests[part::3] for part in range(3))
    sides = peers | {"tailrace": ours}
    for encode in sides.values():
        served(encode, earlier)
    print(f"{'milliseconds':12}{'mean':>8}{'median':>8}{'p99':>8}")
    for name, encode in sides.items():
        times[name], results[name] = served(encode, timed)
        print(
            f"{name:12}", *(f"{x:7.2f}" for x in (times[name].mean(), *np.percentile(times[name], [50, 99])))
        )
    for (ids, _), got, want in zip(timed, results["tailrace"], results["PyTorch"]):
        if not np.linalg.norm(got - want) <= TOLERANCE[args.precision] * np.linalg.norm(want):
            raise SystemExit(f"for shape {ids.shape}, the result is not what PyTorch gives")
    lead = min(times[name].mean() for name in peers) / times["tailrace"].mean()
    print(f"all results agree; tailrace leads by {lead:.2f}x")

    runs = np.array([served(ours, [request] * REPEATS)[0] for request in repeated])
    extra = runs[:, 0] - runs[:, -1]
    print(
        f"a new shape costs {extra.mean():.2f} ms more than an old one (p99 {np.percentile(extra, 99):.2f})"
    )
    print("its first runs take", *(f"{x:.2f}" for x in runs.mean(0)), "ms")


if __name__ == "__main__":
    main()
