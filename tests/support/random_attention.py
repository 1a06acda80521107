"""Random spellings of attention, with feeds of random sizes for each."""

import numpy as np

import tailrace as tr

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 25, 33, 70, 257, 300]


class AttentionMaker:
    """Queries, keys and values are fed as [batch, length, heads, width]."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick("float32", "float32", "float32", "float32", "float64", "float16"))
        self.heads, self.groups = self.pick((1, 1), (3, 3), (3, 3), (4, 2), (3, 1))
        self.d, self.e = (self.pick(1, 3, 8, 16, 20, 32, 64) for _ in "de")
        self.declared = self.pick(None, None, self._sizes())
        self.makers = {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _sizes(self):
        return {"b": self.pick(1, 2, 3), "m": self.pick(1, *LENGTHS), "n": self.pick(*LENGTHS[1:])}

    def _fed(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        x = tr.placeholder(dtype, [(self.declared or {}).get(n) if type(n) is str else n for n in shape])
        self.makers[x] = shape, dtype
        return x

    def feeds(self):
        sizes, feeds = self.declared or self._sizes(), {}
        for x, (shape, dtype) in self.makers.items():
            values = self.rng.standard_normal([sizes.get(n, n) for n in shape])
            feeds[x] = values > -0.3 if dtype.kind == "b" else values.astype(dtype)
        return feeds

    def graph(self):
        with tr.Graph() as graph:
            q = self._fed("b", "m", self.heads, self.d)
            k, v = (self._fed("b", "n", self.groups, width) for width in (self.d, self.e))
            self.b, self.m, self.n = tr.shape(q)[0], tr.shape(q)[1], tr.shape(k)[1]
            k, v = self._for_each_head(k), self._for_each_head(v)
            x = self.pick(self._by_einsum, self._by_transposes, self._keys_first, self._flattened)(q, k)
            x *= self.d**-0.5
            for _ in range(self.rng.integers(4)):
                x = self._adjusted(x)
            p = self._softmax(x)
            for _ in range(self.pick(0, 0, 1, 2)):
                p = self._weighted(p)
            return graph, self._summed(p, v)

    def _for_each_head(self, x):
        if self.groups == self.heads:
            return x
        repeated = tr.tile(x[:, :, :, None], [1, 1, 1, self.heads // self.groups, 1])
        return tr.reshape(repeated, [self.b, self.n, self.heads, x.shape[-1]])

    def _by_einsum(self, q, k):
        return tr.einsum("bnhd,bmhd->bhmn", k, q)

    def _by_transposes(self, q, k):
        return tr.matmul(
            tr.transpose(q, [0, 2, 1, 3]), self.pick(tr.identity, tr.tanh)(tr.transpose(k, [0, 2, 3, 1]))
        )

    def _keys_first(self, q, k):
        return tr.transpose(tr.einsum("bmhd,bnhd->bhnm", q, k), [0, 1, 3, 2])

    def _flattened(self, q, k):
        x = tr.matmul(self._flat(q), self._flat(k), transpose_b=True)
        return tr.reshape(x, [self.b, self.heads, self.m, self.n])

    def _flat(self, x):
        return tr.reshape(tr.transpose(x, [0, 2, 1, 3]), [self.b * self.heads, tr.shape(x)[1], x.shape[-1]])

    def _operand(self, dtype=None):
        shape = self.pick(("b", 1, 1, "n"), ("b", 1, "m", "n"), (self.heads, "m", "n"), ("m", 1), ("n",), ())
        if self.rng.random() < 0.15:
            return tr.transpose(self._fed("n", "m", dtype=dtype))
        return self._fed(*shape, dtype=dtype)

    def _mask(self):
        kind = self.rng.integers(6)
        if kind == 0:
            return tr.range(self.m)[:, None] >= tr.range(self.n)
        if kind == 1:
            ones = tr.ones([1, self.m, self.n], "int32")
            return tr.cumsum(ones, axis=1) >= tr.cumsum(ones, axis=2)
        if kind == 2:
            band = tr.raw_ops.MatrixBandPart(tr.ones([self.m, self.n], self.dtype), -1, 0)
            return tr.cast(band, "bool")
        return self._mask() & self._operand("bool") if kind == 3 else self._operand("bool")

    def _adjusted(self, x):
        return self.pick(
            lambda: x / 3.0,
            lambda: x + self._operand(),
            lambda: tr.tanh(x / 2.0) * 2.0,
            lambda: tr.where(self._mask(), x, tr.constant(-np.inf, self.dtype)),
            lambda: tr.where(self._mask(), x, x - 30.0),
            lambda: x * (kept := tr.cast(self._mask(), self.dtype)) - 1e4 * (1.0 - kept),
            lambda: tr.cast(tr.cast(x, "float64") * 0.5, self.dtype),
        )()

    def _softmax(self, x):
        kind = self.rng.integers(6)
        if kind == 0:
            powers = tr.exp(x - tr.reduce_max(x, -1, keepdims=True))
            return powers / tr.reduce_sum(powers, -1, keepdims=True)
        if kind == 1:
            x = tr.transpose(x, [0, 1, 3, 2])
            powers = tr.exp(x - tr.reduce_max(x, -2)[:, :, None])
            return tr.transpose(1.0 / tr.reduce_sum(powers, -2, keepdims=True) * powers, [0, 1, 3, 2])
        if kind == 2:
            rows = tr.softmax(tr.reshape(x, [self.b * self.heads * self.m, self.n]))
            return tr.reshape(rows, tr.shape(x))
        return tr.exp(tr.log_softmax(x)) if kind == 3 and self.dtype.itemsize > 2 else tr.softmax(x)

    def _weighted(self, p):
        return self.pick(
            lambda: p * tr.cast(self._mask(), self.dtype),
            lambda: self._operand() * p,
            lambda: p / 0.9,
            lambda: tr.where(self._mask(), p, tr.constant(0, self.dtype)),
            lambda: tr.where(self._mask(), tr.constant(0, self.dtype), p),
        )()

    def _summed(self, p, v):
        kind = self.rng.integers(4)
        if kind == 0:
            return tr.einsum("bhmn,bnhe->bmhe", p, v)
        if kind == 1:
            return tr.einsum("bhmn,bnhe->bhem", p, v)
        if kind == 2:
            return tr.matmul(p, tr.tanh(tr.transpose(v, [0, 2, 3, 1])), transpose_b=True)
        y = tr.matmul(tr.reshape(p, [self.b * self.heads, self.m, self.n]), self._flat(v))
        y = tr.transpose(tr.reshape(y, [self.b, self.heads, self.m, self.e]), [0, 2, 1, 3])
        return tr.reshape(y, [self.b, self.m, self.heads * self.e])
