"""Table: a program as int64 words, for replay.py to run.

After a short header, each instruction starts with its opcode, the position of the next one, and a
weight: a guess at its cost, in bytes touched, by which the clock is read seldom yet often enough.

    LAUNCH   kernel  arguments...
    SPREAD   direct  kernel  arguments...     a launch of the pool. For one task, the kernel at `direct`
    JUMP
    TEST     base  offset  elsewhere          goes elsewhere if that bool is false
    SWITCH   base  offset  arms...            goes to the arm that an int32 picks
    COMPUTE  count  steps...                  see registers.py
    READ     base  offset  itemsize  register
    RESERVE  size  block  base                takes its address into `base`, or traps if it is too small
    TRAP     unless_zero                      returns to Python, which says where to go on
    END
    PATCH    unless_zero  place  length  count  (position  register)...  instruction...
    PREPARE  the same                         makes the copy ahead of a loop, and does not run it
    REUSE    unless_zero  place               runs that copy

PATCH runs a copy of an instruction, with registers for some of its words, from a place in the frame. That is
all that symbolic sizes mean to a kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.cpu.llvm import Code
from tailrace.kernels.cpu.runtime.pool import TASK_MASK, spread, spread_arguments
from tailrace.kernels.cpu.runtime.registers import MAX, Registers
from tailrace.kernels.cpu.runtime.workspace import ARENA, BUDGET, ZERO
from tailrace.kernels.native import (
    Assign,
    Branch,
    Buffer,
    Call,
    Fault,
    Item,
    Launch,
    Loop,
    Read,
    Reserve,
    walk,
)
from tailrace.registry.sizes import Int, Size, hint, same

LAUNCH, SPREAD, JUMP, TEST, SWITCH, COMPUTE, READ, RESERVE, TRAP, END, PATCH, PREPARE, REUSE = range(13)
RELEASES_GIL, SLOT_LIST, SCRATCH, FIRST = range(4)  # in the header

INTEGERS = (int, np.integer)
LEAST_WEIGHT, MOST_WEIGHT = 256, 1 << 40
# A lighter program keeps the GIL: getting it back from another thread takes longer than the work.
WEIGHT_WORTH_THE_GIL = 32 << 10


class Instruction:
    """Its words may be other instructions, which stand for their positions."""

    __slots__ = ("goes_to", "opcode", "position", "trap", "weight", "words")

    def __init__(self, opcode: int, words: list[Any], weight: int = 0) -> None:
        self.opcode, self.words, self.weight = opcode, words, weight
        self.goes_to: Instruction | None = None  # unless to the one that follows
        self.trap: Any = None
        self.position = 0


class PythonCall(NamedTuple):
    function: Any
    sizes: list[int]  # registers
    symbols: list[int]


class Growth(NamedTuple):
    size: int  # its register
    block: int
    blame: Any


class Table:
    def __init__(self, items: Sequence[Item], threads: int, budget: int) -> None:
        self.held: list[Any] = []  # the constants and faults that the words refer to
        self.quoted: dict[Size, int] = {}  # the registers of the sizes that faults quote
        self.slots: dict[int, int] = {}  # for each that is used, the register for its address
        self.blocks: dict[int, int] = {}  # likewise. The next one holds what the run has reserved of it
        self.traps: dict[int, tuple[PythonCall | Growth, int]] = {}  # with the position at which to go on
        self.registers = Registers()
        self.allocates = False  # from the heap
        self._threads, self._weight, self._longest_patched = threads, 0, 0
        self._ahead: list[Instruction] | None = None  # what precedes a loop in which no size changes
        self._code = [Instruction(COMPUTE, self.registers.points[0])]
        self._add(items)
        self._emit(END)
        if self.blocks or self.allocates:
            self.registers.set_at_start(BUDGET, budget)
        self.words = self._laid_out()

    def _laid_out(self) -> list[int]:
        position = FIRST
        for instruction in self._code:
            instruction.position = position
            if instruction.opcode != COMPUTE or instruction.words:  # an empty one is only a label
                position += 3 + (instruction.opcode == COMPUTE) + len(instruction.words)
        words = [self._weight > WEIGHT_WORTH_THE_GIL, position, self.registers.new(self._longest_patched)]
        for instruction, following in zip(self._code, [*self._code[1:], Instruction(END, [])]):
            opcode, operands = instruction.opcode, instruction.words
            if opcode != COMPUTE or operands:
                words += opcode, (instruction.goes_to or following).position, instruction.weight
                words += [len(operands)] * (opcode == COMPUTE)
                words += [x.position if type(x) is Instruction else x for x in operands]
            if instruction.trap:
                onward = following if opcode == TRAP else instruction
                self.traps[instruction.position] = instruction.trap, onward.position
            instruction.words = instruction.goes_to = None  # type: ignore[assignment]  # a loop's are a cycle
        return [*words, len(self.slots), *[word for pair in self.slots.items() for word in pair]]

    def _emit(self, opcode: int, *words: Any, weight: int = 0, unless_zero: Int = 1) -> Instruction:
        patches = [(3 + i, self.registers.of(x)) for i, x in enumerate(words) if type(x) is Size]
        if patches or not same(unless_zero, 1):
            template = [opcode, 0, 0, *[0 if type(x) is Size else x for x in words]]
            place = 0 if self._ahead is None else self.registers.new(len(template))
            head = self.registers.of(unless_zero), place, len(template), len(patches)
            opcode, words = PATCH, (*head, *[word for pair in patches for word in pair], *template)
            if self._ahead is None:
                self._longest_patched = max(self._longest_patched, len(template))
            else:
                self._ahead.append(Instruction(PREPARE, list(words)))
                opcode, words = REUSE, head[:2]
        self._code.append(instruction := Instruction(opcode, list(words), min(weight, MOST_WEIGHT)))
        return instruction

    def _define(self, symbols: Sequence[Size]) -> Instruction:
        self._code.append(
            instruction := Instruction(COMPUTE, self.registers.define(symbols) if symbols else [])
        )
        return instruction

    def _add(self, items: Sequence[Item]) -> None:
        for item in items:
            _ENCODERS[type(item)](self, item)

    def _launch(self, launch: Launch) -> None:
        tasks, before = launch.options.get("tasks", 1), self._weight
        words = self._call(launch.code, launch.arguments)
        self.allocates |= launch.options.get("allocates", False)
        if not same(tasks, 1):
            assert type(tasks) is Size or 0 <= tasks <= TASK_MASK
            pool = spread_arguments(self._threads)
            address = spread().address(("int",) * (len(pool) + 1) + ("code",))
            words = [len(pool) + 6, address, *pool, tasks, *words]
        self._weight += LEAST_WEIGHT + launch.options.get("cycles", 0)
        opcode = LAUNCH if same(tasks, 1) else SPREAD
        self._emit(opcode, *words, weight=self._weight - before, unless_zero=launch.unless_zero)

    def _loop(self, loop: Loop) -> None:
        self._weight += WEIGHT_WORTH_THE_GIL + 1
        start, steady = len(self._code), self._ahead is None and not any(map(_sets_sizes, walk([loop])))
        self._ahead = [] if steady else self._ahead
        top, after = self._define(loop.symbols), Instruction(COMPUTE, [])
        self._add(loop.condition)
        self._emit(TEST, *self._place(loop.flag), after)
        self._add(loop.body)
        self._emit(JUMP, weight=LEAST_WEIGHT).goes_to = top
        self._code.append(after)
        if steady:
            self._code[start:start], self._ahead = self._ahead or [], None

    def _branch(self, branch: Branch) -> None:
        starts, ends = [Instruction(COMPUTE, []) for _ in branch.arms], []
        self._emit(SWITCH, *self._place(branch.index), *starts)
        for start, arm in zip(starts, branch.arms):
            self._code.append(start)
            self._add(arm)
            ends.append(self._emit(JUMP))
        after = self._define(branch.symbols)
        for end in ends:
            end.goes_to = after

    def _reserve(self, reserve: Reserve) -> None:
        if (block := reserve.storage.block) is not None:
            size = self.registers.of(reserve.nbytes)
            self._emit(RESERVE, size, block, self._block(block)).trap = Growth(size, block, reserve.blame)

    def _read(self, read: Read) -> None:
        (base, offset), itemsize = self._place(read.buffer), read.buffer.dtype.itemsize
        for i, register in enumerate(self.registers.declare(read.symbols)):
            self._emit(READ, base, offset + i * itemsize, itemsize, register)
        self._define(read.symbols)

    def _assign(self, assign: Assign) -> None:
        sources, targets = [*map(self.registers.of, assign.values)], self.registers.declare(assign.symbols)
        spare = [self.registers.new() for _ in sources]
        moves = [*zip(spare, sources), *zip(targets, spare)]
        self._emit(COMPUTE, *[word for target, source in moves for word in (MAX, target, source, source)])

    def _python(self, call: Call) -> None:
        sizes, symbols = [*map(self.registers.of, call.sizes)], self.registers.declare(call.symbols)
        trap = self._emit(TRAP, self.registers.of(call.unless_zero))
        trap.trap = PythonCall(call.function, sizes, symbols)
        self._define(call.symbols)

    def _call(self, code: Code, arguments: Sequence[Any]) -> list[Any]:
        words: list[Any] = []
        kinds: list[Any] = []
        for position, x in enumerate(arguments):
            if type(x) is Buffer:
                kinds.append(x.dtype)
                words += self._place(x)
            elif isinstance(x, INTEGERS) or type(x) is Size:
                kinds.append("int")
                words.append(x)
            elif isinstance(x, tuple):
                kinds.append(len(x))
                words += x
            elif isinstance(x, list):
                kinds.append("list")
                words += len(x), *x
            elif x is None:
                kinds.append(None)
            elif isinstance(x, Fault):
                kinds.append("fault")
                words.append(x.code)
                self.held.append(x)
                self.quoted |= {n: self.registers.of(n) for n in x.sizes if type(n) is Size}
            elif isinstance(x, Code):
                kinds.append("code")
                words += self._call(x, arguments[position + 1 :])
                break
            else:
                kinds.append("float")
                words += struct.unpack("q", struct.pack("d", x))
        return [code.address(tuple(kinds)), *words]

    def _place(self, x: Buffer) -> tuple[int, Int]:
        storage, offset = x.storage, x.byte_offset
        self._weight += hint(storage.nbytes) + hint(x.size)  # a broadcast outgrows its storage
        if storage.array is not None:
            self.held.append(storage.array)
            storage.start = storage.start or storage.array.ctypes.data
            return ZERO, storage.start + offset
        if storage.slot is not None:
            if storage.slot not in self.slots:
                self.slots[storage.slot] = self.registers.new()
            return self.slots[storage.slot], offset
        return (
            (ARENA, storage.start + offset) if storage.block is None else (self._block(storage.block), offset)
        )

    def _block(self, block: int) -> int:
        if block not in self.blocks:
            self.blocks[block] = self.registers.new(2)
            self.registers.set_at_start(self.blocks[block] + 1, 0)
        return self.blocks[block]


def _sets_sizes(item: Item) -> bool:
    return bool(getattr(item, "symbols", ()))


_ENCODERS: dict[type, Any] = {
    Launch: Table._launch, Loop: Table._loop, Branch: Table._branch, Reserve: Table._reserve,
    Read: Table._read, Assign: Table._assign, Call: Table._python,
}  # fmt: skip
