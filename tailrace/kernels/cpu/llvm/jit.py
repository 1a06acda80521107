"""From a traced function to an address, compiling as seldom as possible.

The cache has two levels. A kernel's name, parameters and the package's sources lead to a digest of
its IR, with no tracing, and that digest leads to machine code. So an edit or an upgrade compiles only
what it has changed.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tailrace import system
from tailrace.kernels import cache
from tailrace.kernels.cpu.llvm import target
from tailrace.kernels.cpu.llvm.launch import SYMBOL, trace
from tailrace.registry.errors import DeviceError

CODES_REMEMBERED = 4096  # for each kernel

_loaded: dict[str, int] = {}


def _environment() -> str:
    package = Path(__file__).parents[3]
    sources = hashlib.sha256()
    for folder in ("registry", "graph/ops", "kernels/native", "kernels/cpu", "kernels/cpu/*"):
        for path in sorted(package.glob(f"{folder}/*.py")):
            sources.update(path.read_bytes())
    return cache.digest(sources.hexdigest(), _COMPILER, system.C_FUNCTIONS, system.CLOCK_UNITS)


_COMPILER = llvm.llvm_version_info, target.TRIPLE, target.CPU, target.FEATURES, Path(__file__).read_bytes()
_ENVIRONMENT = _environment()


class Code:
    """A kernel with its compile-time parameters. Nothing is compiled until a program is loaded.

    `tidy` code already hoists and shares what it can, so it skips the optimiser's slower half.
    """

    def __init__(
        self, body: Callable[..., None], options: dict[str, Any], ours: bool = True, tidy: bool = False
    ) -> None:
        self.body = body
        self.tidy = tidy
        self.options = options
        self.ours = ours and body.__module__.startswith("tailrace.")  # the package's sources decide its IR
        self._addresses: dict[tuple[Any, ...], int] = {}

    def __str__(self) -> str:
        return self.body.__name__.lstrip("_")

    def address(self, kinds: tuple[Any, ...]) -> int:
        """Each kind is a buffer's dtype, a tuple's length, None, or int, float, list, fault or code."""
        if kinds not in self._addresses:
            with cache.compiler_lock():
                self._addresses[kinds] = self._find(kinds)
        return self._addresses[kinds]

    def _find(self, kinds: tuple[Any, ...]) -> int:
        name = f"{self.body.__module__}.{self.body.__qualname__}{kinds}{self.options}"
        faithful = self.ours and "<locals>" not in name and " at 0x" not in name
        return load(
            str(self), name if faithful else None, lambda: trace(self.body, kinds, self.options), self.tidy
        )


def jit(body: Callable[..., None]) -> Callable[..., Code]:
    """Turns a kernel into a function from its keywords to its Code."""

    @functools.lru_cache(CODES_REMEMBERED, typed=True)
    def specialise(**options: Any) -> Code:
        return Code(body, options)

    return functools.wraps(body)(specialise)


def load(title: str, name: str | None, write: Callable[[], str], tidy: bool = False) -> int:
    """The address of SYMBOL in the IR that `write` returns. A `name` stands for that IR in the cache."""
    with cache.compiler_lock():
        shortcut = name and cache.digest(_ENVIRONMENT, name)
        if shortcut and (known := cache.read(shortcut)):
            key = known.decode()
            if key in _loaded:
                return _loaded[key]
            if machine_code := cache.read(key):
                return _link(key, machine_code)
        ir = write()
        key = cache.digest(_COMPILER, tidy, ir)
        if key not in _loaded:
            _link(key, cache.compiled(key, title, lambda: _compile(title, key, ir, tidy)))
        if shortcut:
            cache.write(shortcut, key.encode())
        return _loaded[key]


@functools.cache
def _machine() -> Any:
    # JITLink keeps an object's sections together, which the small code model needs.
    reloc, model = ("pic", "small") if system.JIT_LINK else ("static", "large")
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=2, reloc=reloc, codemodel=model, jit=True
    )


@functools.cache
def _engine() -> Any:
    try:
        llvm.check_jit_execution()
    except OSError as problem:
        raise DeviceError(f"this system forbids generated code ({problem}); use compile=False") from None
    engine = llvm.create_lljit_compiler(use_jit_link=system.JIT_LINK)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # workers may still run its code as Python exits
    return engine


def _compile(title: str, key: str, ir: str, tidy: bool) -> bytes:
    machine = _machine()
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(ir, context) as module,
    ):
        module.triple, module.data_layout = target.TRIPLE, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, tuning)
        with passes, _few_passes() if tidy else passes.getModulePassManager() as manager:
            manager.run(module, passes)
        if folder := os.environ.get("TAILRACE_DUMP"):
            Path(folder, f"{title}-{key[:8]}.ll").write_text(str(module))
            Path(folder, f"{title}-{key[:8]}.s").write_text(machine.emit_assembly(module.clone()))
        return machine.emit_object(module)


def _few_passes() -> Any:
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    manager.add_loop_rotate_pass()
    return manager


def _link(key: str, machine_code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
    for name, address in system.pinned_symbols(_undefined_symbols(machine_code)).items():
        builder.import_symbol(name, address)
    library = builder.export_symbol(SYMBOL[1:]).link(_engine(), key)
    library.detach()  # or the code would be unloaded along with this object
    _loaded[key] = library[SYMBOL[1:]]
    return _loaded[key]


def _undefined_symbols(elf: bytes) -> Iterator[str]:
    with llvm.ObjectFileRef.from_data(elf) as file:
        sections = {section.name(): section.data() for section in file.sections()}
    for name, section in struct.iter_unpack("<I2xH16x", sections[b".symtab"]):
        if name and not section:
            yield sections[b".strtab"][name:].partition(b"\0")[0].decode()
