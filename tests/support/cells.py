"""Recurrent layers over [steps, rows, features], in the ways in which people write them."""

import numpy as np

import tailrace as tr


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def blank(x, units):
    return tr.zeros(tr.stack([tr.shape(x)[1], units]))


def simple(x, units=24, **options):
    cell = lambda h, step: tr.tanh(step @ weights(x.shape[2], units) + h @ weights(units, units))
    return tr.scan(cell, x, blank(x, units), **options)


def lstm_step(step, h, c):
    units = h.shape[1]
    gates = tr.concat([step, h], 1) @ weights(step.shape[1] + units, 4 * units) + weights(4 * units)
    write, keep, new, show = tr.split(gates, 4, 1)
    c = tr.sigmoid(keep + 1) * c + tr.sigmoid(write) * tr.tanh(new)
    return tr.sigmoid(show) * tr.tanh(c), c


def lstm(x, units=20):
    """A step whose first feature is low is masked."""

    def cell(state, step):
        return tuple(tr.where(step[:, :1] > -1, a, b) for a, b in zip(lstm_step(step, *state), state))

    return list(tr.scan(cell, x, (blank(x, units), blank(x, units))))


def stacked(x):
    def cell(state, step):
        lower = lstm_step(step, *state[:2])
        return *lower, *lstm_step(lower[0], *state[2:])

    return list(tr.scan(cell, x, tuple(blank(x, units) for units in (12, 12, 7, 7))))


def gru(x, units=33):
    """It resets before the product, and indexes the input itself, up to each row's own length."""
    lengths = tr.range(tr.shape(x)[1]) * 2

    def body(t, h):
        given = tr.split(x[t] @ weights(x.shape[2], 3 * units), 3, 1)
        reset, keep = (
            tr.sigmoid(a + b) for a, b in zip(given, tr.split(h @ weights(units, 2 * units), 2, 1))
        )
        new = keep * h + (1 - keep) * tr.tanh(given[2] + (reset * h) @ weights(units, units))
        return t + 1, tr.raw_ops.Select(t < lengths, new, h)

    return list(tr.while_loop(lambda t, h: t < tr.shape(x)[0], body, (0, blank(x, units))))
