"""The one way from a graph and its sharding to a rank's executor: build, verify and bind."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.api import room
from shardwright.api.devices import Gpus
from shardwright.common.errors import ShardwrightError
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.program import verify
from shardwright.program.build import build, build_update
from shardwright.program.inputs import NeedsWholeBatch
from shardwright.program.program import Program
from shardwright.program.sharding import Sharding
from shardwright.program.target import Target
from shardwright.program.update import Training
from shardwright.runtime import waiting
from shardwright.runtime.cpu import arena
from shardwright.runtime.cpu.attention import attention_kernel
from shardwright.runtime.cpu.compiler import CompilerError, shared_compiler
from shardwright.runtime.cuda import memory
from shardwright.runtime.cuda.executor import CudaExecutor
from shardwright.runtime.executor import CpuExecutor, Executor
from shardwright.runtime.job.world import World
from shardwright.strategies.shardable import ShardableGraph


@dataclass
class StepCompiler:
    """Its programs share their weights and their working memory. Every rank must make each call."""

    world: World
    gpus: Gpus | None
    has_kernels: bool
    """False if the CPU is to run on NumPy."""
    seed: int = 0
    local_inputs: Sequence[str] = ()
    """The names of the batch's inputs, if each rank is given only its share of them."""
    _store: Any = field(init=False)
    _update_store: Any = field(init=False)

    def __post_init__(self) -> None:
        self._store = memory.new_store(self.gpus.device) if self.gpus else arena.new_store()
        self._update_store = self._store.beside()

    @property
    def target(self) -> Target:
        return Target.CUDA if self.gpus else Target.CPU_HOSTS if self.world.hosts > 1 else Target.CPU

    def apart(self) -> "StepCompiler":
        """One with weights of its own, which takes whole batches."""
        return replace(self, local_inputs=())

    @waiting.at_length()
    def compile_ahead(self, graph: ShardableGraph, trains: bool) -> None:
        """For a rank that waits for the plan: the slowest kernels to compile are the same under any plan."""
        types = {x.node.outputs[0].dtype for x in graph.ops if x.node.op is attention}
        if self.has_kernels and not self.gpus:
            with suppress(CompilerError):  # binding reports it
                self.world.accelerate(shared_compiler())
                for dtype, op in itertools.product(types, (attention, attention_grad)[: 1 + trains]):
                    attention_kernel(shared_compiler(), op, dtype)

    def build(self, graph: ShardableGraph, sharding: Sharding, training: Training | None, call: str) -> Program:
        def own(local_inputs: Sequence[str]) -> Program | None:
            with suppress(NeedsWholeBatch):
                return build(graph, sharding, training, self.world.rank, self.seed, self.target, local_inputs)
            return None

        program, lacking = self.world.together(call, lambda: own(self.local_inputs), lambda found: found is None)
        found: Program = self.world.together(call, lambda: own(()))[0] if program is None or any(lacking) else program
        return found

    def build_update(self, graph: ShardableGraph, sharding: Sharding, training: Training) -> Program:
        return build_update(graph, sharding, training, self.world.rank, self.target)

    def bind(self, program: Program, make_room: Callable[[], object] = object) -> Executor:
        """It calls `make_room` if the executors that it made before must be dropped."""
        world, gpus, store = self.world, self.gpus, self._store
        if program.gradient_factor is not None:  # an update alone leaves the retained results where they are
            store = self._update_store
        if mismatch := self._mismatch(program):
            raise unfit(mismatch)
        if not (gpus or store.is_used):
            room.check_programs(world, program.memory)
        growths = store.growths
        try:
            if gpus:
                return CudaExecutor(program, world, gpus.device, gpus.transport, store, make_room)
            return CpuExecutor(program, world, self.has_kernels, store, make_room)
        finally:  # all ranks must keep the same programs, though only some may have needed more memory
            if any(world.agree("parallelize", store.growths > growths)):
                make_room()

    def _mismatch(self, program: Program) -> str | None:
        if (world := self.world).size == 1:
            return None
        own, position = verify.communication_of(program), program.position
        world.agree("parallelize")
        if world.total(verify.balance(own, position)):
            return verify.unlike(world.gather(own._replace(between_stages=[])), position)
        firsts = range(0, world.size, math.prod(position.mesh[1:]))
        return verify.first_mismatch([world.from_rank(own.between_stages, first) for first in firsts])


def unfit(mismatch: str) -> ShardwrightError:
    return ShardwrightError(
        f"the ranks' programs do not fit together: {mismatch}. An op of your own must read all of its tensors "
        "whatever their shards' sizes; if there is none, this is a fault in Shardwright."
    )
