"""Kernels that instantiate a template from `runtime/cuda/cu/` with a struct which describes their arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.graph.place import Run
from shardwright.program.instructions import Access
from shardwright.runtime.cuda.launches import THREADS, Argument, CudaLaunch, Workspace, cuda_type, index_type
from shardwright.runtime.cuda.sizes import SizeNames


class KernelContext(NamedTuple):
    workspace: Workspace
    shared_bytes: int
    """The most that a block may have."""
    general: bool = False


class Description:
    """The struct `C`, of which a kernel's statement has the instance `c`.

    Templates read what is fixed as `C::NAME`, and the rest as `c.NAME`, which is a constant too in the constant form.
    """

    def __init__(self, arrays: Iterable[Access], general: bool) -> None:
        self.sizes = SizeNames(general, index_type(arrays))
        self._members: list[str] = []
        self.keeps_to_registers = False
        """Otherwise the compiler may spill a few, so that one more block fits on a multiprocessor."""

    def types(self, **dtypes: np.dtype) -> None:
        self._members += [f"typedef {cuda_type(dtype)} {name};" for name, dtype in dtypes.items()]

    def fixed(self, **constants: int) -> None:
        """What stays in the source in either form, and so must take few values."""
        self._members += [f"static constexpr Index {name} = {int(x)};" for name, x in constants.items()]

    def counts(self, **counts: int) -> None:
        self._varying(self.sizes.count, counts)

    def divisors(self, **counts: int) -> None:
        self._varying(self.sizes.divisor, counts)

    def _varying(self, spell: Callable[[str, int], str], counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            if (text := spell(name, count)) != name:
                self.fixed(**{name: int(text)})

    def method(self, name: str, kind: str, expression: str) -> None:
        """A function of the index `i`."""
        self._members.append(f"__device__ __forceinline__ {kind} {name}(Index i) const {{ return {expression}; }}")

    def offset(self, name: str, runs: Iterable[Run]) -> str:
        return self.sizes.offset("i", runs, (f"{name}_size", f"{name}_stride"), wide=True)

    def walks(self, **walks: Iterable[Run]) -> None:
        """Functions that give the offset of the i-th element along some runs."""
        for name, runs in walks.items():
            self.method(name, "long long", self.offset(name, runs))

    def launch(
        self, statement: str, arguments: Mapping[str, Argument], blocks: int, threads: int = THREADS, shared: int = 0
    ) -> list[CudaLaunch]:
        if not blocks:
            return []
        arguments = {**arguments, **self.sizes.arguments}
        parameters = ", ".join(f"{_parameter_type(argument)} {name}" for name, argument in arguments.items())
        bounds = f"{threads}, 1" if self.keeps_to_registers else threads
        lines = [
            "struct KERNEL_description {",
            f"typedef {self.sizes.index_type} Index;",
            f"static constexpr Index THREADS = {threads}, SHARED_BYTES = {shared};",
            *(f"{kind} {name};" for name, kind in self.sizes.types.items()),
            *self._members,
            "};",
            f'extern "C" __global__ void __launch_bounds__({bounds}) KERNEL({parameters}) {{',
            "typedef KERNEL_description C;\ntypedef C::Index Index;",
            f"const C c{{{', '.join(self.sizes.initial_values().values())}}};",
            f"{statement};\n}}\n",
        ]
        return [CudaLaunch("\n".join(lines), blocks, threads, tuple(arguments.values()), shared)]


def _parameter_type(argument: Argument) -> str:
    if isinstance(argument, Access):
        return f"{cuda_type(argument.buffer.dtype)} *"
    return "long long" if isinstance(argument, int) else "double"


def runs_of(access: Access, without: int | None = None) -> list[Run]:
    """Along all dimensions, or all but one."""
    return [run for axis, run in enumerate(zip(access.shape, access.strides, strict=True)) if axis != without]
