"""A CUDA-aware MPI of the kind that users meet: it sends from a GPU's memory, but crashes when it reduces there."""

_REDUCTIONS = ("Allreduce", "Iallreduce", "Reduce", "Ireduce", "Reduce_scatter", "Ireduce_scatter")


def without_reductions_on_gpus(communicator, runtime):
    from mpi4py import MPI

    def is_on_gpu(message):
        buffer = message[0] if isinstance(message, list | tuple) else message
        if buffer is None or buffer is MPI.IN_PLACE:
            return False
        address = MPI.buffer(buffer).address
        return any(start <= address < start + len(memory) for start, memory in runtime.device_memory.items())

    def guarded(name):
        def call(self, sent, received, *rest, **named):
            assert not (is_on_gpu(sent) or is_on_gpu(received)), f"{name} was given a device pointer"
            return getattr(MPI.Intracomm, name)(self, sent, received, *rest, **named)

        return call

    return type("Communicator", (MPI.Intracomm,), {name: guarded(name) for name in _REDUCTIONS})(communicator)
