"""NVRTC and the driver: a "cubin" is a shared library, made by the C++ compiler from the same source."""

import ctypes
import os
import re
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path

from support.emulator.signatures import driver_prototype, header_constant

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", f"-I{_HERE}"]
# A vector at an odd address stops the process, as it would stop a GPU.
_CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_USUAL_SHARED_BYTES = 48 << 10


def _compile(text, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CXX", "c++"), *_FLAGS, *flags, "-x", "c++", "-", "-o", f"{folder}/library.so"]
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        assert not done.returncode, done.stderr[:4000]
        return Path(folder, "library.so").read_bytes()


def _load(image):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


@cache
def _launch():
    launch = _load(_compile((_HERE / "threads.cpp").read_text(), "-O1", "-fcf-protection=none")).launch
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 3, ctypes.c_char_p
    return launch


class Nvrtc:
    def __init__(self):
        self._programs, self.planted = {}, []
        """Faults: pairs of a text in the source, and what is compiled in its place."""

    def getVersion(self):
        """It keeps the shim's kernels apart from real ones in the cache."""
        own = b"".join(file.read_bytes() for file in sorted([Path(__file__), *_HERE.glob("*.h")]))
        return 0, zlib.crc32(own + repr(self.planted).encode())

    def getSupportedArchs(self):
        return 75, 80, 90

    def createProgram(self, src, name, headers, include_names):
        program = {"source": src}
        self._programs[id(program)] = program
        return id(program)

    def compileProgram(self, prog, options):
        source, capability = self._programs[prog]["source"], re.search(r"=sm_(\d+)", " ".join(options))[1]
        assert int(capability) in self.getSupportedArchs()
        capability = "75" if source.startswith("#define SW_PLAIN") else capability
        for right, wrong in self.planted:
            source = source.replace(right, wrong)
        kernels = re.findall(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(", source)
        exports = "".join(f'EXPORT({name})\nextern "C" const int bound_{name} = {most};\n' for most, name in kernels)
        text = f'#include "shim.h"\n#include "builtins.h"\n{source}{exports}'
        self._programs[prog]["image"] = _compile(text, f"-D__CUDA_ARCH__={capability}0", "-O0", *_CHECKS)

    def getCUBIN(self, prog):
        return self._programs[prog]["image"]

    def getProgramLog(self, prog):
        return ""

    def destroyProgram(self, prog):
        del self._programs[prog]


class DriverLibrary:
    """What is called through `ctypes`."""

    def __init__(self, runtime):
        self._runtime, self.status = runtime, 0

    def cuGraphInstantiateWithFlags(self, *arguments):
        prototype = driver_prototype("cuGraphInstantiate")  # the header defines that name as this one
        return ctypes.CFUNCTYPE(ctypes.c_int, *prototype.values())(self._instantiate)(*arguments)

    def _instantiate(self, ready, graph, flags):
        keeps_priorities = flags == header_constant("CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY")
        ctypes.c_void_p.from_address(ready).value = self._runtime.graphInstantiate(graph)
        return self.status if keeps_priorities else 1


class Driver:
    def __init__(self, real, runtime):
        self._real, self._runtime, self._modules, self._shared_limits = real, runtime, [], {}
        self._most_threads = {}

    def moduleLoadData(self, image):
        self._modules.append(_load(image))
        return len(self._modules)

    def moduleGetFunction(self, module, funcname):
        function = ctypes.cast(self._modules[module - 1][f"enter_{funcname}"], ctypes.c_void_p).value
        self._most_threads[function] = ctypes.c_int.in_dll(self._modules[module - 1], f"bound_{funcname}").value
        return function

    def funcSetAttribute(self, f, attribute, value):
        assert attribute == self._real.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        assert value <= self._runtime.deviceGetAttribute(self._runtime.real.cudaDevAttrMaxSharedMemoryPerBlockOptin, 0)
        self._shared_limits[f] = value

    def launchKernel(self, f, grid_dim_x, block_dim_x, shared_mem_bytes, stream, kernel_params, extra, **further):
        assert set(further.values()) == {1} and not extra
        assert 0 < grid_dim_x < 2**31 and 0 < block_dim_x <= self._most_threads[f] <= 1024 and block_dim_x % 32 == 0
        assert shared_mem_bytes <= self._shared_limits.get(f, _USUAL_SHARED_BYTES)
        self._runtime.calls["launchKernel"] += 1

        def run():
            fault = _launch()(f, kernel_params, grid_dim_x, block_dim_x, shared_mem_bytes)
            assert fault is None, fault

        self._runtime.enqueue(stream, run)
