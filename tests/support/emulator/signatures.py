"""The installed libraries' real signatures: CuPy's from its compiled functions, and cuBLAS's from its header."""

import ctypes
import operator
import re
from functools import cache
from pathlib import Path

_RANGES = {
    "int": (-(2**31), 2**31),
    "unsigned int": (0, 2**32),
    "size_t": (0, 2**64),
    "intptr_t": (-(2**63), 2**63),
}
_CLASSES = {"bytes": bytes, "str": str}


@cache
def _parameters(function):
    """Cython writes the signature, with its C types, into the first line of the docstring."""
    listed = re.match(r"[\w.]+\((.*)\)", function.__doc__.splitlines()[0])[1]
    found = [re.fullmatch(r"(?:(.*) )?(\w+)(=.*)?", text).groups() for text in filter(None, listed.split(", "))]
    return [parameter for parameter in found if parameter[1] != "self"]


def check_call(function, arguments):
    parameters = _parameters(function)
    required = sum(default is None for _, _, default in parameters)
    assert required <= len(arguments) <= len(parameters), f"{function.__name__} got {len(arguments)} arguments"
    for (kind, name, _), argument in zip(parameters, arguments, strict=False):
        if kind in _RANGES:
            assert _RANGES[kind][0] <= operator.index(argument) < _RANGES[kind][1], f"{name} is no {kind}"
        else:
            assert isinstance(argument, _CLASSES.get(kind, object)), f"{name} is no {kind}"
    return {name: argument for (_, name, _), argument in zip(parameters, arguments, strict=False)}


class Checked:
    """Has the real thing's names and constants. Calls go to the stand-in, by the real parameters' names."""

    def __init__(self, real, stand_in):
        self._real, self._stand_in = real, stand_in

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not callable(real) or (isinstance(real, type) and issubclass(real, Exception)):
            return real
        stand_in = getattr(self._stand_in, name)
        return lambda *arguments: stand_in(**check_call(real, arguments))


@cache
def _header(name):
    from cuda.pathfinder import find_nvidia_header_directory

    folder = Path(find_nvidia_header_directory("cublas" if "cublas" in name else "cudart"))
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", (folder / name).read_text(), flags=re.DOTALL)


@cache
def header_constant(name):
    """Of cuBLAS, cuBLASLt or the driver. Some are defined as two others together."""
    text = "".join(map(_header, ("cublas_api.h", "cublasLt.h", "library_types.h", "cuda.h")))
    value = re.search(rf"\b{name}\s*=\s*\(?([-\w |]+)", text)[1]
    return sum(header_constant(x) if x[0].isalpha() else int(x, 0) for x in value.replace(" ", "").split("|"))


def _prototype(listed):
    """The names and ctypes of a function's parameters. Enumerations are ints."""
    sizes = {"int64_t": ctypes.c_int64, "long long int": ctypes.c_longlong, "size_t": ctypes.c_size_t}
    sizes |= dict.fromkeys(("uint64_t", "unsigned long long"), ctypes.c_uint64)
    prototype = {}
    for text in listed.split(","):
        kind, name, brackets = re.fullmatch(r"(.*?)\s*(\w+)(\[\])?", text.strip()).groups()
        is_pointer = brackets or "*" in kind or re.search("(Handle|Stream|Desc|Layout|Preference)_t$|CUgraph", kind)
        prototype[name] = ctypes.c_void_p if is_pointer else sizes.get(kind, ctypes.c_int)
    return prototype


def cublas_prototype(function):
    header = _header("cublasLt.h" if function.startswith("cublasLt") else "cublas_api.h")
    return _prototype(re.search(rf"CUBLASWINAPI\s+{function}\(([^)]*)\)", header)[1])


@cache
def driver_prototype(function):
    return _prototype(re.search(rf"CUDAAPI\s+{function}\(([^)]*)\)", _header("cuda.h"))[1])


def cublas_fields(structure):
    body = re.search(rf"typedef struct {{([^}}]*)}} {structure};", _header("cublasLt.h"))[1]
    return re.findall(r"(\w+) (\w+)(?:\[(\d+)\])?;", body)


def check_keywords(function, arguments):
    """pybind11 writes each overload's parameters into the docstring."""
    overloads = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\) ->", function.__doc__, re.MULTILINE)
    assert any(set(arguments) <= set(re.findall(r"(\w+): ", x)) for x in overloads), (function.__name__, *arguments)
