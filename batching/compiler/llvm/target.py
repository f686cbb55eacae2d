"""The processor, and LLVM, which is imported when the first kernel is compiled."""

import ctypes
import functools
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batching.compiler.ir.graph import Unsupported


class Target(NamedTuple):
    cpu: str
    features: str
    # Of a vector register.
    bits: int
    has_fma: bool
    # PyTorch's library, if it may have Sleef's vector functions.
    library: ctypes.CDLL | None


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding  # type: ignore[import-untyped]

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def host() -> Target:
    llvm = _llvm()
    has = llvm.get_host_cpu_features()
    bits = 512 if has.get("avx512dq") else 256 if has.get("avx2") else 128
    has_fma = has.get("fma", not has.get("sse2"))
    # Windows passes vectors in another way.
    paths = [Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{x}" for x in ("so", "dylib")]
    library = next((ctypes.CDLL(str(path)) for path in paths if path.exists()), None)
    return Target(llvm.get_host_cpu_name(), has.flatten(), bits, has_fma, library)


def address_of(function: Any) -> str:
    """A function of a loaded library, as a callee in LLVM's text."""
    return f"inttoptr (i64 {ctypes.cast(function, ctypes.c_void_p).value} to ptr)"


def attributes(target: Target) -> str:
    """Group 0, which every function has."""
    widths = (f'"{x}-vector-width"="{target.bits}"' for x in ("prefer", "min-legal"))
    return f"attributes #0 = {{ noinline nounwind {' '.join(widths)} }}"


def _free(*parts: Any) -> None:
    for part in parts:
        part.close()


class Code:
    """A module in machine code, which lives as long as this object."""

    def __init__(self, text: str, target: Target, imports: set[str]) -> None:
        llvm = _llvm()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            target.cpu, target.features, opt=1, jit=True
        )
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self.engine = llvm.create_mcjit_compiler(module, machine)
        # The garbage collector might free the context first, which the engine still needs.
        weakref.finalize(self, _free, self.engine, context).atexit = False
        # LLVM ends the process at a symbol that it cannot find.
        if missing := sorted(x for x in imports if not llvm.address_of_symbol(x)):
            raise Unsupported(f"the C library has no function {missing[0]}")
        self.engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self.engine.get_function_address(name))
