"""Retrieval: the best k of a million embeddings, among the items that pass a filter.

python examples/retrieval.py [--items 1000000] [-k 5] [--max-price 20] [--device gpu] [--shards 8]
"""

import argparse
import functools
import time

import numpy as np

import tailrace as tr


def catalogue(items, width=64):
    """Stands in for your own data: a unit vector and a price for each item."""
    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((items, width), np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings, rng.uniform(1, 100, items).astype(np.float32)


def build(embeddings=None, prices=None):
    """The items are constants of the graph, or else they are fed."""
    with tr.Graph() as graph:
        if embeddings is None:
            embeddings = tr.placeholder("float32", [None, None], name="embeddings")
            prices = tr.placeholder("float32", [None], name="prices")
        queries = tr.placeholder("float32", [None, embeddings.shape[1]], name="queries")
        max_price = tr.placeholder("float32", [], name="max_price")
        k = tr.placeholder("int32", [], name="k")  # a const input: each value of it gets its own plan
        similarity = tr.matmul(queries, embeddings, transpose_b=True)
        affordable = tr.where(prices <= max_price, similarity, -np.inf)
        scores, ids = tr.top_k(affordable, tr.minimum(k, tr.size(prices)))
        tr.identity(scores, name="scores")
        tr.where(scores > -np.inf, ids, -1, name="ids")  # -1 where fewer than k items pass
    return graph


def search_shards(embeddings, prices, feeds, device="cpu"):
    """The same search over Dask arrays: the best k of each shard, and then the best k of those."""
    import dask

    with build() as graph:  # map_blocks joins the shards' results along the first axis
        candidates = [tr.transpose(graph.tensor(name)) for name in ("ids", "scores")]
    items = {"embeddings": embeddings, "prices": prices}
    ids, scores = tr.map_blocks(graph, feeds | items, candidates, device=device)
    first_items = np.repeat(np.cumsum([0, *embeddings.chunks[0][:-1]]), ids.chunks[0])
    ids, scores = (x.T for x in dask.compute(ids, scores))
    ids = np.where(ids < 0, -1, ids + first_items).astype(np.int32)
    # Candidates stand in the order of their shards, so a tie still goes to the lower id.
    with tr.Graph() as merge:
        best, places = tr.top_k(scores, min(feeds["k"], scores.shape[1]))
        winners = tr.gather(ids, places, batch_dims=1)
    return tr.Session(merge).run([winners, best])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("-k", type=int, default=5)
    parser.add_argument("--max-price", type=float, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shards", type=int, help="search that many shards with Dask")
    args = parser.parse_args(argv)

    embeddings, prices = catalogue(args.items)
    feeds = {"queries": embeddings[:4], "max_price": args.max_price, "k": args.k}
    if args.shards:
        import dask.array as da

        rows = -(-args.items // args.shards)
        shards = da.from_array(embeddings, (rows, -1), name=False), da.from_array(prices, rows, name=False)
        search = functools.partial(search_shards, *shards, feeds, args.device)
    else:
        session = tr.Session(build(embeddings, prices), device=args.device)
        search = functools.partial(session.run, ["ids", "scores"], feeds)
    search()  # the first run makes the plan
    start = time.perf_counter()
    ids, scores = search()
    print(f"{len(ids)} queries over {args.items:,} items in {1000 * (time.perf_counter() - start):.1f} ms")
    for query, row in enumerate(zip(ids, scores)):
        print(f"like item {query}:", ", ".join(f"{i} ({score:.2f})" for i, score in zip(*row) if i >= 0))


if __name__ == "__main__":
    main()
