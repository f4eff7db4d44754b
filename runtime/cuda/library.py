"""CuPy's bindings to CUDA. Nothing here uses CuPy's arrays, memory pool or kernel cache."""

import ctypes
import importlib.util
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from shardwright.runtime.cache import cache_folder

INSTALL = 'Run `pip install "shardwright[cuda13]"`, or `[cuda12]` if nvidia-smi shows CUDA 12.'
_CUPY_VERSION, _DRIVER = 14, "libcuda.so.1"


class NoGpu(Exception):
    """Why steps cannot run on a GPU. `expected` says that nothing suggests that the user counts on one."""

    def __init__(self, reason: str, remedy: str, expected: bool = False) -> None:
        super().__init__(reason, remedy, expected)
        self.reason, self.remedy, self.expected = reason, remedy, expected


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip(" =")), type(error).__name__)


def has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def check_installed() -> None:
    """The checks that do not import CuPy, which takes a second and some memory."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise NoGpu("CUDA_VISIBLE_DEVICES hides every GPU", "Unset it, or list some.", expected=True)
    if importlib.util.find_spec("cupy") is None:
        raise NoGpu("CuPy is not installed", INSTALL, expected=not has_driver())
    if not has_driver():
        raise NoGpu("CuPy is installed, but there is no NVIDIA driver", "Install one, or in Docker pass `--gpus all`.")


def _move_cupy_cache() -> None:
    """Importing CuPy makes its cache folder, and fails if the home folder cannot be written."""
    if "CUPY_CACHE_DIR" not in os.environ:
        usual = Path(os.path.expanduser("~/.cupy/kernel_cache"))
        with suppress(OSError):
            if usual.is_absolute():
                usual.mkdir(parents=True, exist_ok=True)
        if not os.access(usual, os.W_OK):
            os.environ["CUPY_CACHE_DIR"] = str(cache_folder() / "cupy")


@cache
def bindings() -> Any:
    """The module `cupy.cuda`, with its `runtime`, `driver` and `nvrtc`."""
    _move_cupy_cache()
    try:
        import cupy
    except (ImportError, OSError) as error:
        raise NoGpu(f"CuPy cannot be imported ({first_line(error)})", INSTALL) from None
    if int(cupy.__version__.split(".")[0]) < _CUPY_VERSION:
        raise NoGpu(f"CuPy {cupy.__version__} is older than {_CUPY_VERSION}", INSTALL)
    return cupy.cuda


def nccl() -> Any:
    """The module `cupy.cuda.nccl`, or None without NCCL."""
    bindings()
    module = importlib.import_module("cupy.cuda.nccl")
    return module if module.available else None


def _loaded(name: str) -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def cublas() -> Any:
    """The C library itself: CuPy's wrappers of it refuse to run while a graph is captured."""
    return _loaded("cublas")


def cublas_lt() -> Any:
    return _loaded("cublasLt")


def driver() -> Any:
    """The driver's C library, for what CuPy does not wrap."""
    return ctypes.CDLL(_DRIVER)


def has_cudnn() -> bool:
    return importlib.util.find_spec("cudnn") is not None


def cudnn() -> Any:
    """cuDNN's front end. It opens two libraries by their bare names, which works once they are loaded."""
    _loaded("cudart"), _loaded("cudnn")
    return importlib.import_module("cudnn")
