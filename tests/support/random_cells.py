"""Random recurrent loops. Most are cells, and the rest miss by one step, such as a view that mixes rows."""

import random

import numpy as np

import tailrace as tr
from tests.support.cells import weights

ops = tr.raw_ops
FEATURES = 6
WIDTHS = [1, 2, 3, 6, 8, 17, 32]


class RandomCell:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.sizes = [(rng.choice([0, 1, 2, 5, 9]), rng.choice([1, 2, 3, 6, 19])) for _ in range(2)]
        self.sizes.insert(0, (rng.choice([3, 6]), rng.choice([1, 2, 6])))
        declared = [rng.choice([None, None, n]) for n in self.sizes[0]]
        self.sizes = [tuple(d or n for d, n in zip(declared, sizes)) for sizes in self.sizes]
        self.time_major = rng.random() < 0.5
        with tr.Graph() as self.graph:
            self.x = tr.placeholder("float32", [*declared[:: 1 if self.time_major else -1], FEATURES])
            self.outputs = self.loop(self.x if self.time_major else tr.transpose(self.x, [1, 0, 2]))

    def feeds(self):
        for sizes in self.sizes:
            shape = (*sizes[:: 1 if self.time_major else -1], FEATURES)
            yield {self.x: np.random.default_rng(shape).standard_normal(shape, np.float32)}

    def loop(self, x):
        rng, steps, self.rows = self.rng, tr.shape(x)[0], tr.shape(x)[1]
        self.summary, backwards, skipped = tr.reduce_sum(x, 0), rng.random() < 0.3, rng.choice([0, 0, 0, 1])
        widths = [rng.choice(WIDTHS) for _ in range(rng.randint(1, 3))]
        firsts = [self.resized(self.summary, width) for width in widths]
        kept_width, stride = rng.choice(WIDTHS), rng.choice([1, 2, -3])
        trail = tr.TensorArray("float32", size=steps)
        trail = trail.unstack(tr.ones(tr.stack([steps, self.rows, kept_width])))

        def body(t, count, states, trail):
            self.t, self.count = t, count
            place = lambda: rng.choice([t, t, steps - 1 - t, t - skipped, -1 - t, t // 2])
            self.pool = [*states, x[place()], *[x[place()]] * (rng.random() < 0.3)]
            self.pool.append(tr.tanh(self.product(states[0])))
            for _ in range(rng.randint(1, 7)):
                self.pool.append(self.step())
            states = [self.next_state(states, width) for width in widths]
            trail = trail.write(rng.choice([t, t, t, steps - 1 - t]), self.pick(kept_width))
            return t + (-1 if backwards else 1), count + stride, states, trail

        going = (lambda t, *_: t >= skipped) if backwards else (lambda t, *_: t < steps)
        start = steps - 1 if backwards else skipped
        t, count, states, trail = tr.while_loop(going, body, (start, 5, firsts, trail))
        has_elements = all(steps for steps, _ in self.sizes)  # or else their shape is not known
        return [t, count, *states, *[trail.stack()] * has_elements]

    def next_state(self, states, width):
        """Now and then an old one, so that states stand still or change places."""
        alike = [x for x in states if x.shape[1] == width]
        return self.rng.choice(alike) if self.rng.random() < 0.15 else tr.tanh(self.pick(width))

    def pick(self, width=None):
        x = self.rng.choice(self.pool[-3:] if self.rng.random() < 0.5 else self.pool)
        return x if width is None else self.resized(x, width)

    def resized(self, x, width):
        if x.shape[1] >= width and self.rng.random() < 0.8:
            start = self.rng.randint(0, x.shape[1] - width)
            return x[:, start : start + width]
        return self.product(x, width)

    def product(self, x, width=None):
        matrix = weights(x.shape[1], width or self.rng.choice(WIDTHS))
        return x @ matrix if self.rng.random() < 0.7 else tr.matmul(x, matrix.T.copy(), transpose_b=True)

    def step(self):
        x = self.pick()
        width, rows = x.shape[1], self.rows
        other, row_numbers = (lambda: self.pick(width)), tr.range(rows)
        usual = [
            lambda: self.product(x),
            lambda: self.product(tr.concat([x, self.pick()], 1)),
            lambda: x + other(),
            lambda: tr.sigmoid(x) * other(),
            lambda: tr.maximum(x, other()) - weights(width),
            lambda: x * self.resized(self.summary, 1),
            lambda: x + tr.cast(self.rng.choice([self.t, self.count]), "float32") / 8,
            lambda: tr.where((row_numbers < self.t)[:, None], x, other()),
            lambda: ops.Select(row_numbers % 3 <= self.t, x, other()),
            lambda: tr.reshape(tr.sin(tr.reshape(x, [-1])), [-1, width]),
            lambda: tr.transpose(weights(4, width) @ tr.transpose(x)),
            lambda: tr.reshape(x[:, None] @ weights(width, 3), [-1, 3]),
        ]
        doubtful = [
            lambda: x[::-1],
            lambda: x[:, ::-1],
            lambda: x[:, ::2],
            lambda: x + other()[:1],
            lambda: x * self.pick(1),
            lambda: tr.concat([x, self.pick()], 1),
            lambda: tr.concat([x[1:], x[:1]], 0),
            lambda: tr.reshape(tr.transpose(x), [-1, width]),
            lambda: tr.reshape(tr.reshape(tr.tile(x, [1, 2]), [-1, width]) @ weights(width, 2), [-1, 4]),
            lambda: tr.tanh(x @ tr.transpose(x)) @ x / 8,
            lambda: x @ (weights(width, 3) * tr.cast(self.t, "float32") / 8),
            lambda: x - tr.reduce_mean(x, self.rng.randrange(2), keepdims=True),
            lambda: tr.cast(tr.cast(x, "float64") / 3, "float32"),
        ]
        return self.rng.choice(doubtful if self.rng.random() < 0.1 else usual)()
