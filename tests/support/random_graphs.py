"""Random graphs that stress a planner: views of views, shared values, updates, lists, loops and branches.

Values are integers, so that any two correct executors agree exactly.
"""

import math
import random

import numpy as np

import tailrace as tr

ops = tr.raw_ops
SHAPES = [(6,), (2, 3), (3, 2), (4, 6), (2, 3, 4), (1, 6), (4, 1, 6), (96, 96)]
DEEPEST = 3


class Maker:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.depth = 0
        self.counters = []  # scalars that the planner cannot know
        self.dynamic = self.rng.random() < 0.3

    def graph(self):
        """A graph, its fetches and its feeds."""
        numbers, feeds = np.random.default_rng(self.rng.getrandbits(32)), {}
        with tr.Graph() as graph:
            for shape in [(), *self.rng.choices(SHAPES, k=3)]:
                feeds[tr.placeholder("int32", shape)] = numbers.integers(-9, 10, shape, "int32")
            scalar, *pool = feeds
            self.counters.append(scalar)
            pool.append(tr.constant(numbers.integers(-9, 10, self.rng.choice(SHAPES), "int32")))
            pool = self.grow(pool, self.rng.randint(4, 16))
            fetches = [*pool[-2:], *self.rng.choices(pool, k=2)]
        return graph, fetches, feeds

    def grow(self, pool, count):
        pool = list(pool)
        steps = [self.arithmetic] * 4 + [self.view] * 4 + [self.reduce, self.join, self.update, self.update]
        steps += [self.take, self.gather, self.tensor_list, self.tensor_array] + [self.island] * self.dynamic
        steps += [self.loop, self.loop, self.branch] * (self.depth < DEEPEST)
        for _ in range(count):
            made = self.rng.choice(steps)(self.pick(pool), pool)
            pool += [x for x in (made if isinstance(made, list) else [made]) if x.shape and x.size < 30_000]
        return pool

    def pick(self, pool):
        return self.rng.choice(pool[-3:] if self.rng.random() < 0.6 else pool)

    def shaped(self, pool, shape):
        """Some value of this shape: one from the pool as it is, if there is one."""
        size = math.prod(shape)
        fitting = [x for x in pool if x.size == size]
        if fitting and self.rng.random() < 0.9:
            return tr.reshape(self.pick(fitting), shape)
        x = self.pick(pool)
        return tr.reshape(tr.tile(tr.reshape(x, [-1]), [-(-size // x.size)])[:size], shape)

    def index(self, count):
        known = self.rng.random() < 0.2
        return (tr.constant(3) if known else self.rng.choice(self.counters) + self.rng.randint(0, 2)) % count

    def arithmetic(self, x, pool):
        shape = [n if self.rng.random() < 0.8 else 1 for n in x.shape[self.rng.randint(0, 1) :]]
        y = self.shaped(pool, shape)
        return self.rng.choice(
            [tr.add, tr.subtract, tr.multiply, tr.maximum, lambda a, b: tr.where(a > b, -a, b)]
        )(x, y)

    def view(self, x, pool):
        rng, kind = self.rng, self.rng.randrange(4)
        if kind == 0:
            return tr.transpose(x, rng.sample(range(len(x.shape)), len(x.shape)))
        if kind == 1:
            first = rng.choice([n for n in (1, 2, 3, 4, 6) if x.size % n == 0])
            return tr.reshape(x, [first, -1])
        if kind == 2:
            return tr.broadcast_to(x, [2, *x.shape]) if len(x.shape) < 4 else x[0]
        cuts = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(1, None), slice(None, -1)]
        return x[tuple(rng.choice(cuts if n > 1 else cuts[:2]) for n in x.shape)]

    def reduce(self, x, pool):
        axis = self.rng.choice([-1, -1, 0])
        reduced = self.rng.choice([tr.reduce_sum, tr.reduce_max])(x, axis, keepdims=True)
        return self.rng.choice([reduced, x - reduced, reduced * 3, tr.cumsum(x, axis)])

    def join(self, x, pool):
        axis = self.rng.randrange(len(x.shape))
        if x.shape[axis] % 2 == 0 and self.rng.random() < 0.4:
            return tr.concat(self.rng.sample(tr.split(x, 2, axis), 2), axis)
        return self.rng.choice([tr.concat, tr.stack])([x, self.shaped(pool, x.shape)], axis)

    def update(self, x, pool):
        row = self.rng.choice([self.shaped(pool, x.shape[1:]), x[0]])
        start = tr.stack([self.index(x.shape[0]), *[0] * len(row.shape)])
        if self.rng.random() < 0.5:
            return ops.XlaDynamicUpdateSlice(x, row[None], start)
        return tr.tensor_scatter_nd_add(x, start[None, :1], row[None])

    def take(self, x, pool):
        return x[self.index(x.shape[0])][None]

    def gather(self, x, pool):
        batch = self.rng.randrange(len(x.shape))
        indices = self.shaped(pool, [*x.shape[:batch], self.rng.choice([3, x.shape[batch]])])
        return tr.gather(x, indices % x.shape[batch], axis=batch, batch_dims=batch)

    def tensor_list(self, x, pool):
        count = x.shape[0]
        old = tr.TensorArray("int32", count).unstack(x)
        new = old.write(self.index(count), self.shaped(pool, x.shape[1:]))
        return [tr.reshape(new.stack(), x.shape), tr.reshape(old.read(self.index(count)), [1, *x.shape[1:]])]

    def tensor_array(self, x, pool):
        handle, flow = ops.TensorArrayV3(3, dtype="int32", element_shape=x.shape, clear_after_read=False)
        flow = ops.TensorArrayWriteV3(handle, self.index(3), x, flow)
        return ops.TensorArrayReadV3(handle, self.index(3), flow, dtype="int32")

    def island(self, x, pool):
        return x + tr.reduce_sum(ops.Unique(tr.reshape(x, [-1]))[0])

    def inside(self, pool, like):
        self.depth += 1
        pool = self.grow(pool, self.rng.randint(0, 5))
        self.depth -= 1
        return [self.shaped(pool, x.shape) for x in like]

    def loop(self, x, pool):
        carried = [x, *self.rng.choices([x, *pool], k=self.rng.randint(0, 2))]
        iterations = self.rng.choice([0, 1, 3, 3, self.index(3)])

        def body(i, rows, *values):
            self.counters.append(i)
            values = self.inside([*self.rng.choices(pool, k=2), *values], values)
            self.counters.pop()
            return i + 1, rows.write(i, values[0]), *values

        rows = tr.TensorArray("int32", 3, element_shape=x.shape)
        _, rows, *values = tr.while_loop(lambda i, *_: i < iterations, body, [0, rows, *carried])
        return [*values, tr.reshape(rows.stack(), [3, *x.shape])]

    def branch(self, x, pool):
        like = [x, self.pick(pool)]
        return list(tr.switch_case(self.index(4), [lambda: self.inside(pool, like)] * self.rng.randint(2, 3)))
