"""Native kernels that parse tf.train.Examples and SequenceExamples.

One pass checks all of each example, and stores the features of fixed shape. Of any other feature it notes the
span of bytes and the number of values, for the kernels in features.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.arrays import examples as reference
from tailrace.kernels.arrays.primitives import zeros
from tailrace.kernels.arrays.sequence_examples import parse_sequences_v2
from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Reporter,
    Value,
    jit,
    loop,
    otherwise,
    share,
    stack,
    tasks_for,
    variable,
    when,
    where,
    worker,
    workers_for,
)
from tailrace.kernels.cpu.strings import wire
from tailrace.kernels.cpu.strings.features import (
    ABSENT,
    BYTES,
    CYCLES_PER_FEATURE,
    FLOATS,
    KINDS,
    MISMATCHED,
    NONE,
    Values,
    copy_elements,
    steps,
)
from tailrace.kernels.cpu.strings.index import Index, View
from tailrace.kernels.cpu.strings.making import fail, fault_of, launch_making
from tailrace.kernels.cpu.strings.objects import opened
from tailrace.kernels.cpu.strings.rows import accumulate
from tailrace.kernels.native import Buffer, Step
from tailrace.registry import DType, kernel
from tailrace.registry.dtypes import int64, string, uint8, uint32

# The words that describe a wanted feature. PLACE is the number of its spans, or else counts the elements of
# the fixed features before it. SIZE is what its number of values must be, or be a multiple of, or ANY.
KIND, SIZE, PLACE, DEFAULT, FEATURE_WORDS = range(5)
ANY = -1
REQUIRED, RAGGED = -1, -2  # in place of the position of a default

Feature = tuple[bytes, DType, Any, bool]  # see _ScanExamples


def _keys(features: Sequence[Feature]) -> np.ndarray:
    return np.array([key for key, *_ in features], string)


def _parse_again(features: Sequence[Feature], lists: Sequence[Feature] | None, text: bytes) -> None:
    """With the array kernel, for its error. It is asked for a ragged feature as for a padded one."""
    x, none, shapes = np.array([text], string), _keys(()), tuple(shape for _, _, shape, _ in features)
    defaults = [
        zeros(np, (0,) if required else () if None in shape else shape, dtype)
        for _, dtype, shape, required in features
    ]
    if lists is None:
        reference.parse_v2(x, x, none, _keys(features), none, defaults, sparse_types=(), dense_shapes=shapes)
        return
    sparse = list(takewhile(lambda each: each[2] is None, lists))
    dense = [each for each in lists if each[2] is not None]
    groups = sparse, dense, lists[len(sparse) + len(dense) :]
    types = [tuple(dtype for _, dtype, *_ in group) for group in groups]
    optional = np.array([not required for *_, required in dense], bool)
    parse_sequences_v2(
        x, x, none, _keys(features), none, *map(_keys, groups), optional, defaults, context_sparse_types=(),
        context_dense_shapes=shapes, feature_list_sparse_types=types[0], feature_list_dense_types=types[1],
        feature_list_dense_shapes=tuple(each[2] for each in dense), feature_list_ragged_value_types=types[2],
    )  # fmt: skip


def _described(features: Sequence[Feature], lists: Sequence[Feature]) -> np.ndarray:
    words, ragged, elements, defaults = [], 0, dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for _, dtype, shape, required in features:
        if None in shape:
            words.append((KINDS[dtype], math.prod(shape[1:]), ragged, RAGGED))
            ragged += 1
        else:
            size, default = math.prod(shape), REQUIRED if required else defaults[dtype]
            words.append((KINDS[dtype], size, elements[dtype], default))
            elements[dtype] += size
            defaults[dtype] += size * (not required)
    for place, (_, dtype, shape, required) in enumerate(lists, ragged):
        size = ANY if shape is None else math.prod(shape)
        words.append((KINDS[dtype], size, place, REQUIRED if required else RAGGED))
    return np.array(words, int64).reshape(-1, FEATURE_WORDS)


def _index(features: Sequence[Feature]) -> Buffer:
    return Index(_keys(features), np.empty((len(features), 0))).buffer


class Scan(NamedTuple):
    """Buffers and numbers while planning, and Pointers and Values in the kernel."""

    examples: Any
    rows: Any
    described: Any  # the features, and then the feature lists
    feature_count: Any
    feature_index: Any
    list_count: Any
    list_index: Any  # None for an Example
    outcomes: Any  # scratch: for each thread, what the present example has of each
    outcomes_apart: Any
    fault: Any
    default_strings: Any
    default_floats: Any
    default_integers: Any
    strings: Any
    floats: Any
    integers: Any
    spans: Any
    splits: Any


@kernel("_ScanExamples", device="cpu", native=True)
def scan(
    step: Step, examples: Buffer, defaults: Sequence[Buffer], *, features: Sequence[Feature], lists: Any
) -> None:
    *outputs, summary = step.outputs
    described = _described(features, lists or ())
    cycles = (len(described) + 1) * CYCLES_PER_FEATURE + int(described[:, SIZE].sum())
    tasks = tasks_for(step, examples.size * cycles, examples.size)
    apart = len(described) + CACHE_LINE // 8
    outcomes = step.scratch(int64, (workers_for(step, tasks), apart))
    job = Scan(
        examples, examples.size, step.constant(described), len(features), _index(features), len(lists or ()),
        None if lists is None else _index(lists), outcomes, apart,
        fault_of(step, partial(_parse_again, features, lists)), *defaults, *outputs,
    )  # fmt: skip
    launch_making(step, _scan(), *job, tasks=tasks)
    accumulate(step, job.splits, summary)


def _wanted(view: View, start: Value, end: Value, refuse: wire.Refuse) -> Value:
    """The number of the feature that a pair is for, or a negative one."""
    first, last = variable(start), variable(start)
    with wire.messages(start, end, 1, refuse) as key:
        first.set(key[0])
        last.set(key[1])
    return view.row(view.key(Pointer.at(first.get(), uint8), last.get() - first.get()))


class _Scanner:
    """Traces the scan of one example. Of two pairs with one key, the later counts."""

    def __init__(self, job: Scan, full: Reporter, row: Value, bases: Pointer) -> None:
        self.job, self.full, self.row, self.bases = job, full, row, bases
        self.outcomes = job.outcomes + worker() * job.outcomes_apart

    def refuse(self) -> None:
        fail(self.job.fault, self.job.examples[self.row])

    def _words(self, number: Value) -> Pointer:
        return self.job.described + number * FEATURE_WORDS

    def _target(self, words: Pointer) -> Pointer:
        """Of a fixed feature. All its rows lie together."""
        element = words[PLACE] * self.job.rows + self.row * words[SIZE]
        return Pointer.at(self.bases[words[KIND]] + element * _itemsize(words[KIND]), uint8)

    def _note(self, words: Pointer, start: Any, end: Any) -> None:
        span = self.job.spans + 2 * (words[PLACE] * self.job.rows + self.row)
        span[0], span[1] = start, end

    def _count(self, words: Pointer, outcome: Value) -> None:
        with when(outcome == ABSENT):
            self._note(words, 0, 0)
        self.job.splits[words[PLACE] * (self.job.rows + 1) + self.row + 1] = where(
            outcome == ABSENT, 0, outcome
        )

    def feature(self, view: View, start: Value, end: Value) -> None:
        number = _wanted(view, start, end, self.refuse)
        kind, room, target = variable(NONE), variable(0), variable(self.bases.cast(uint8))
        with when(number >= 0):
            kind.set((words := self._words(number))[KIND])
            with when(words[DEFAULT] == RAGGED):
                self._note(words, start, end)
            with otherwise():
                room.set(words[SIZE])
                target.set(self._target(words))
        values = Values(kind.get(), target.get(), room.get(), self.full, self.refuse)
        with wire.messages(start, end, 2, self.refuse) as feature:
            values.read(*feature)
        with when(number >= 0):
            self.outcomes[number] = values.outcome()

    def feature_list(self, view: View, start: Value, end: Value) -> None:
        number = _wanted(view, start, end, self.refuse)
        kind, size, count, fits = variable(NONE), variable(ANY), variable(0), variable(True)
        with when(number >= 0):
            kind.set((words := self._words(self.job.feature_count + number))[KIND])
            size.set(words[SIZE])
            self._note(words, start, end)
        with steps(start, end, self.refuse) as feature:
            (values := Values(kind.get(), None, 0, None, self.refuse)).read(*feature)
            right = (size.get() == ANY) | (values.count.get() == size.get())
            fits.set(fits.get() & right & (values.outcome() != MISMATCHED))
            count.add(1)
        with when(number >= 0):
            self.outcomes[self.job.feature_count + number] = where(fits.get(), count.get(), MISMATCHED)

    def finish(self, number: Value) -> None:
        """Checks what the example has of a feature, and supplies its default."""
        words, outcome = self._words(number), self.outcomes[number]
        is_list, size = number >= self.job.feature_count, words[SIZE]
        with when(
            (outcome == MISMATCHED) | ((outcome == ABSENT) & (words[DEFAULT] == REQUIRED)), likely=False
        ):
            self.refuse()
        with when(is_list | (words[DEFAULT] == RAGGED)):
            with when(~is_list & (size > 1) & (outcome > 0)), when(outcome % size != 0):
                self.refuse()
            self._count(words, outcome)
        with otherwise(), when(outcome != size):
            with when(outcome != ABSENT):
                self.refuse()
            itemsize = _itemsize(words[KIND])
            source = Pointer.at(self.bases[len(KINDS) + words[KIND]] + words[DEFAULT] * itemsize, uint32)
            copy_elements(self._target(words).cast(uint32), source, size * itemsize >> 2)


def _itemsize(kind: Value) -> Value:
    return where(kind == FLOATS, 4, 8)


@jit
def _scan(full: Reporter, job: Scan) -> None:
    bases = stack(int64, 2 * len(KINDS) + 1)  # by kind: the outputs, and then the defaults
    defaults = job.default_strings, job.default_floats, job.default_integers
    for i, array in enumerate([job.strings, job.floats, job.integers, *defaults], BYTES):
        bases[i] = array.address
    features, lists = View.of(job.feature_index), job.list_index and View.of(job.list_index)
    with loop(*share(job.rows)) as row:
        scanner, (data, length) = _Scanner(job, full, row, bases), opened(job.examples[row])
        with loop(job.feature_count + job.list_count) as number:
            scanner.outcomes[number] = ABSENT
        with wire.fields(data.address, data.address + length, scanner.refuse) as (found, start, end):
            with when(found == wire.tag(1)), wire.messages(start, end, 1, scanner.refuse) as pair:
                scanner.feature(features, *pair)
            if lists:
                with when(found == wire.tag(2)), wire.messages(start, end, 1, scanner.refuse) as pair:
                    scanner.feature_list(lists, *pair)
        with loop(job.feature_count + job.list_count) as number:
            scanner.finish(number)
