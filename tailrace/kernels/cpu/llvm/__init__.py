"""A thin layer over LLVM, in which a kernel reads like the loop that it makes.

    @jit
    def scale(source: Pointer, target: Pointer, length: Value, factor: Value, *, negate: bool) -> None:
        start, stop = share(length, multiple=lanes(source.dtype))
        for at, mask in vectors(start, stop, lanes(source.dtype)):
            x = source.load(at, lanes(source.dtype), mask) * factor.astype(source.dtype)
            target.store(at, -x if negate else x, mask)

    step.launch(scale(negate=True), x, out, x.size, 0.5, tasks=tasks_for(step, cycles))

The function is traced: Python's own `if` and `for` run while compiling, and `when` and `loop` in the
code. Keywords are compile-time parameters, hashable and with a faithful `repr`. Positional parameters
(`*rest` too) are the launch's arguments, and code is made for each combination of their kinds:

    Buffer          a Pointer to its first element, with its dtype
    int, float      an int64 or float64 Value. Wherever an int goes, so does a symbolic size
    tuple of ints   a tuple of int64 Values, as for a shape or strides
    list of ints    a Pointer to them, so that one piece of code serves any length
    Fault           a Reporter: `fault.report(value)`. The kernel goes on, and must stay in bounds
    None            None
    Code            a Callback, which owns all the arguments after it: `then(row, count)` runs that
                    code on this thread, where `passed(2)` gives the two integers

A parameter that is annotated with a NamedTuple takes an argument for each field, so the kernel's
`job: Job` is the launch's `*job`, with Pointers and Values in place of Buffers and numbers.

`tasks=n` runs the kernel n times, on any threads and in any order. It reads `task()`, `task_count()`
and `worker()`, which is below `min(tasks, device.threads)` and differs between tasks that overlap.
`cycles=n` tells the replay loop of work that far outlasts a pass over the buffers.

Values (values.py) are scalars or vectors of any real dtype or bool, with NumPy's operators. Operands
must agree in dtype; a Python number adopts the other's, and a scalar is repeated to meet a vector.
Halves can only be moved, chosen by `where`, and converted. Lanes of 1 means a scalar.

    x.astype  x.bitcast  x[lane]  x.with_lane  x.shuffle  x.reduce
    mask.any  mask.all  mask.bits  x.trailing_zeros  x.leading_zeros  x.popcount
    constant  splat  iota  first  join  where  fma  maximum  minimum  larger  smaller  intrinsic

Pointers (memory.py) count in elements: `p + n`, `p[i]`, `p[i] = x`, `p.cast(dtype)`, `p.address`.

    p.load  p.store  p.gather  p.stream  p.prefetch  p.fetch_add  p.compare_swap
    either  stack  table  variable  copy_bytes  fence

Control (control.py). A Value made inside a block cannot be used after it: keep it in a `variable`.

    with loop(stop) as i, or loop(start, stop, step)      with forever(), leave(), leave_if(c)
    with when(c), then perhaps with otherwise()           finish(), which returns from the kernel
    for at, mask in vectors(start, stop, lanes)           @subroutine, for code that is not inlined
    with covering(count, lanes) as at                     with runs_of(start, stop, length) as (line, at, n)
    for indices in batches(count, size)

The processor (target.py): VECTOR_BYTES, REGISTERS, CACHE_LINE, lanes, lanes_within, has("avx2").
Set TAILRACE_DUMP to a folder to get the IR and the assembly of whatever is compiled.
"""

from tailrace.kernels.cpu.llvm.arithmetic import first, fma, iota, join, larger, maximum, minimum, smaller
from tailrace.kernels.cpu.llvm.control import (
    batches,
    covering,
    finish,
    forever,
    leave,
    leave_if,
    loop,
    otherwise,
    runs_of,
    subroutine,
    vectors,
    when,
)
from tailrace.kernels.cpu.llvm.jit import Code, jit
from tailrace.kernels.cpu.llvm.launch import (
    Callback,
    Reporter,
    passed,
    share,
    task,
    task_count,
    tasks_for,
    worker,
    workers_for,
)
from tailrace.kernels.cpu.llvm.memory import (
    Pointer,
    Variable,
    copy_bytes,
    either,
    fence,
    stack,
    table,
    variable,
)
from tailrace.kernels.cpu.llvm.target import CACHE_LINE, REGISTERS, VECTOR_BYTES, has, lanes, lanes_within
from tailrace.kernels.cpu.llvm.values import Value, constant, intrinsic, splat, where

__all__ = [
    "CACHE_LINE", "REGISTERS", "VECTOR_BYTES", "Callback", "Code", "Pointer", "Reporter", "Value", "Variable",
    "batches", "constant", "copy_bytes", "covering", "either", "fence", "finish", "first", "fma", "forever",
    "has", "intrinsic", "iota", "jit", "join", "lanes", "lanes_within", "larger", "leave", "leave_if", "loop",
    "maximum", "minimum", "otherwise", "passed", "runs_of", "share", "smaller", "splat", "stack",
    "subroutine", "table", "task", "task_count", "tasks_for", "variable", "vectors", "when", "where",
    "worker", "workers_for",
]  # fmt: skip
