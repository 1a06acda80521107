"""Runs small launches, and whole loops of them, in one kernel of one block, with barriers between.

A launch takes part by giving the option `work`: about how many elements it touches. That promises
that its kernel is right as a single block of THREADS threads. Other options save barriers:

- `writes` lists the only buffers that it changes;
- `solo`: only the first thread acts;
- `fenced`: it ends with a barrier.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailrace.kernels.gpu.grids import MAX_INT32_COUNT, THREADS, VECTOR_BYTES
from tailrace.kernels.gpu.runtime.entry import Entry, Writer, first_byte
from tailrace.kernels.native import Branch, Buffer, Item, Launch, Loop, Storage, buffers_of, leaves, walk
from tailrace.registry.sizes import Int, Size, ceil_div, known_divisor, lower_bound, sym_max, upper_bound

LAUNCH_WORK = 6 << 10  # elements that one block gets through in the time that a launch would cost
ITERATION_WORK = 32 << 10  # the same, for an iteration of a loop in a graph
MAX_LAUNCHES = 192  # in one kernel, to bound the time to compile it
MIRRORED_BYTES = 32 << 10
WORD_MASK = 2**64 - 1


def buffers(items: Sequence[Item]) -> Iterator[Buffer]:
    return (x for item in walk(items) for x in buffers_of(item))


def is_small(item: Item) -> bool:
    """Whether one block does all of it sooner than the whole GPU would through separate launches."""
    inner = list(leaves([item]))
    if len(inner) > MAX_LAUNCHES or any("work" not in launch.options for launch in inner):
        return False
    excess = sum(max(0, upper_bound(launch.options["work"]) - LAUNCH_WORK) for launch in inner)
    return excess <= (0 if isinstance(item, Launch) else ITERATION_WORK)


def stitched(items: Sequence[Item], indirect: bool, repeated: bool) -> Entry:
    """Concrete sizes are compiled in only where a loop repeats the code. Other kernels serve any shapes."""
    looping = any(isinstance(item, Loop) for item in items)
    writer = _Stitcher(indirect, fixed=repeated or looping)
    for stretch in _stretches(items) if looping else ():
        writer.mirror(stretch)
    text = writer.text("tailrace_stitched", f"{THREADS}, 1", writer.body(items))
    text = "#define STITCHED\n" + "#define FIXED_SIZES\n" * (writer.fixed and not writer.sizes) + text
    return Entry("tailrace_stitched", text, tuple(writer.words), (1, 1, 1), (THREADS, 1, 1), writer.shared)


def _in_arena(storage: Storage) -> bool:
    return storage.array is None and storage.host is None and storage.slot is None and storage.block is None


def _stretches(items: Sequence[Item]) -> list[Storage]:
    """The bytes of the arena and of blocks that the items use, shortest stretch first.

    Storages that overlap go together, so nothing need be known of which are alive.
    """
    used = list({x.storage: None for x in buffers(items) if upper_bound(x.storage.nbytes)})
    stretches: list[Storage] = []
    for storage in sorted(filter(_in_arena, used), key=lambda storage: storage.start):
        start, stop = storage.start, storage.start + storage.nbytes
        if stretches and start < stretches[-1].start + stretches[-1].nbytes:
            last = stretches.pop()
            start, stop = last.start, max(stop, last.start + last.nbytes)
        stretches.append(Storage(stop - start, start=start))
    for block in sorted({storage.block for storage in used if storage.block is not None}):
        tenants = [storage for storage in used if storage.block == block]
        if not any(storage.resized for storage in tenants):
            stretches.append(Storage(sym_max(0, *[storage.nbytes for storage in tenants]), block=block))
    return sorted(stretches, key=lambda stretch: upper_bound(stretch.nbytes))


class _Use(NamedTuple):
    storage: Storage
    writes: bool
    solo: bool

    def races(self, other: _Use) -> bool:
        a, b = self.storage, other.storage
        if not (self.writes or other.writes) or (self.solo and other.solo):
            return False
        if _in_arena(a) and _in_arena(b):
            return a.start < b.start + b.nbytes and b.start < a.start + a.nbytes
        return a is b or ((a.slot, a.block) == (b.slot, b.block) != (None, None))


class _Stitcher(Writer):
    def __init__(self, indirect: bool, fixed: bool) -> None:
        super().__init__(indirect)
        self.files["runtime/control.cu"] = None
        self.fixed = fixed
        self.mirrors: dict[Storage, int] = {}  # where stretches lie in shared memory meanwhile
        self.shared = 0
        self.bases: dict[Storage, str] = {}
        self.sizes: dict[Size, str] = {}
        self.declarations = ["Steering steering{frame};"]
        self.lines: list[str] = []
        self.unfenced: list[_Use] = []  # since the last barrier

    def mirror(self, stretch: Storage) -> None:
        if self.shared + (nbytes := upper_bound(stretch.nbytes)) <= MIRRORED_BYTES:
            self.mirrors[stretch] = self.shared
            self.shared += ceil_div(nbytes, VECTOR_BYTES) * VECTOR_BYTES

    def integer(self, value: Int) -> str:
        if not self.fixed:
            return self.word(value)
        if type(value) is Size:
            return self.sizes.get(value) or self.sizes.setdefault(value, self._bounded(value))
        return f"int64({int(value) & WORD_MASK}ull)"

    def _bounded(self, size: Size) -> str:
        """With what is known of it, which settles most tests of edges and alignment."""
        step, least, most = known_divisor(size), lower_bound(size), upper_bound(size)
        if least < 0 or most >= MAX_INT32_COUNT:
            return self.word(size)
        return f"within<{least // step}, {most // step}, {step}>({self.word(size // step)})"

    def pointer(self, buffer: Buffer) -> str:
        if not self.fixed:
            return super().pointer(buffer)
        storage = buffer.storage
        if storage not in self.bases:
            self.bases[storage] = self._mirrored(storage) or self._declared(storage)
        return f"({buffer.dtype.name}*)({self.bases[storage]} + {self.integer(buffer.byte_offset)})"

    def _mirrored(self, storage: Storage) -> str | None:
        for stretch, place in self.mirrors.items():
            if storage.block is not None and storage.block == stretch.block:
                return f"mirrors() + {place}"
            inside = storage.start - stretch.start
            if _in_arena(storage) and _in_arena(stretch) and 0 <= inside < stretch.nbytes:
                return f"mirrors() + {place + inside}"
        return None

    def _declared(self, storage: Storage) -> str:
        name, address = f"base{len(self.declarations)}", super().pointer(first_byte(storage))
        if storage.slot is None:
            address = f"aligned({address})"
        self.declarations.append(f"uint8* {name} = {address};")
        return name

    def body(self, items: Sequence[Item]) -> list[str]:
        pairs = [
            (f"mirrors() + {place}", self._declared(stretch), self.integer(stretch.nbytes))
            for stretch, place in self.mirrors.items()
        ]
        self._sequence(items)
        if not pairs:
            return [*self.declarations, *self.lines]
        before = [f"move_bytes({near}, {far}, {size});" for near, far, size in pairs]
        after = [f"move_bytes({far}, {near}, {size});" for near, far, size in pairs]
        return [*self.declarations, *before, "__syncthreads();", *self.lines, "__syncthreads();", *after]

    def _sequence(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Launch):
                self._launch(item)
            elif isinstance(item, Loop):
                self._barrier()
                self.lines.append("while (true) {")
                self._sequence(item.condition)
                self._steer("if (!steering.goes_on({})) break;", item.flag)
                self._sequence(item.body)
                self._barrier()
                self.lines.append("}")
            elif isinstance(item, Branch):
                for number, arm in enumerate(item.arms):
                    self._steer(f"if (steering.takes({{}}, {number})) {{{{", item.index)
                    self._sequence(arm)
                    self._barrier()
                    self.lines.append("} else {")
                self.lines.append("}" * len(item.arms))

    def _launch(self, launch: Launch) -> None:
        used, solo = list(buffers([launch])), launch.options.get("solo", False)
        written = {x.storage for x in launch.options.get("writes", used)}
        self._follow([_Use(x.storage, x.storage in written, solo) for x in used])
        if type(launch.unless_zero) is Size:
            self.lines.append(f"if ({self.integer(launch.unless_zero)}) {self.call(launch)}")
            return
        self.lines.append(self.call(launch))
        if launch.options.get("fenced"):
            self.unfenced = []

    def _steer(self, statement: str, choice: Buffer) -> None:
        """The first thread reads the choice, and tells the others at a barrier."""
        self._follow([_Use(choice.storage, False, True)])
        self.lines.append(statement.format(self.pointer(choice)))
        self.unfenced = []

    def _follow(self, uses: list[_Use]) -> None:
        if any(use.races(earlier) for use in uses for earlier in self.unfenced):
            self._barrier()
        elif any(use.solo for use in uses):
            self.lines.append("keep_order();")
        self.unfenced += uses

    def _barrier(self) -> None:
        if self.unfenced:
            self.lines.append("__syncthreads();")
        self.unfenced = []
