"""Find out whether a GPU runs what we compile for it."""

import numpy as np

from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.library import first_line

_THREADS = 32
_SOURCE = (
    f'extern "C" __global__ void __launch_bounds__({_THREADS}) KERNEL(int *out) {{\n'
    "out[threadIdx.x] = fold_lanes(32, (int)threadIdx.x, [](int a, int b) { return a + b; });\n}\n"
)


def fault(device: Device) -> str | None:
    """What went wrong when a warp added up its lanes' numbers, if anything did."""
    runtime, sums = device.runtime, np.zeros(_THREADS, np.int32)
    try:
        function = device.compiler.functions([_SOURCE])[_SOURCE]
        argument = np.array([runtime.malloc(sums.nbytes)], np.uintp)
        table, address = np.array([argument.ctypes.data], np.uintp), int(argument[0])
        device.driver.launchKernel(function, 1, 1, 1, _THREADS, 1, 1, 0, device.compute, table.ctypes.data, 0)
        runtime.memcpyAsync(sums.ctypes.data, address, sums.nbytes, runtime.memcpyDeviceToHost, device.compute)
        runtime.streamSynchronize(device.compute)
        runtime.free(address)
    except RuntimeError as error:
        return first_line(error)
    return None if (sums == sum(range(_THREADS))).all() else "its result is wrong"
