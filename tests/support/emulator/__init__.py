"""A GPU made of the CPU: the product's CUDA source, compiled by a C++ compiler, behind stand-ins for the libraries.

Every call to a stand-in is first checked against the signature of the installed library's function. What this cannot
show is speed, and any way in which a real card or library departs from its manual.
"""

from types import SimpleNamespace

from shardwright.runtime.cuda import library, transports
from support.emulator.blas import EmulatedCublas
from support.emulator.blas_lt import EmulatedCublasLt
from support.emulator.cudnn import Cudnn
from support.emulator.kernels import Driver, DriverLibrary, Nvrtc
from support.emulator.nccl import Nccl
from support.emulator.runtime import Runtime
from support.emulator.signatures import Checked

_REAL = library.bindings(), library.nccl()


class Emulator:
    def __init__(self, uuids=(b"a",), capability=90):
        real, real_nccl = _REAL
        self.runtime, self.nvrtc = Runtime(real.runtime, uuids, capability), Nvrtc()
        self.driver, self.cublas_lt = DriverLibrary(self.runtime), EmulatedCublasLt(self.runtime)
        self.cudnn = Cudnn(self.runtime)
        self.bindings = SimpleNamespace(
            runtime=Checked(real.runtime, self.runtime),
            driver=Checked(real.driver, Driver(real.driver, self.runtime)),
            nvrtc=Checked(real.nvrtc, self.nvrtc),
        )
        self.cublas, self.nccl = EmulatedCublas(self.runtime), Nccl(real_nccl, self.runtime)
        self._nccl = Checked(real_nccl, self.nccl)

    def install(self, monkeypatch, has_nccl=True, cuda_aware=False):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(library, "has_driver", lambda: True)
        monkeypatch.setattr(library, "bindings", lambda: self.bindings)
        monkeypatch.setattr(library, "cublas", lambda: self.cublas)
        monkeypatch.setattr(library, "cublas_lt", lambda: self.cublas_lt)
        monkeypatch.setattr(library, "cudnn", lambda: self.cudnn)
        monkeypatch.setattr(library, "driver", lambda: self.driver)
        monkeypatch.setattr(library, "nccl", lambda: self._nccl if has_nccl else None)
        if cuda_aware:
            monkeypatch.setattr(transports, "mpi_is_cuda_aware", lambda: True)
        return self
