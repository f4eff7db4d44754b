"""Every layout of an uneven tensor goes to every other, and large arrays travel in pieces."""

import itertools

import numpy as np

import shardwright as sw
from shardwright.graph.ir import Placeholder
from shardwright.graph.place import box_slices
from shardwright.planner.search import space_meshes
from shardwright.program.buffers import assign_offsets
from shardwright.program.instructions import Program
from shardwright.program.lower import Lowering
from shardwright.program.ops import redistribute
from shardwright.runtime.executor import CpuExecutor
from shardwright.runtime.world import world
from shardwright.strategies.layout import PARTIAL, REPLICATED, Position, axes_of
from shardwright.strategies.sites import layouts_over


def moved(local, sizes, source, target, position):
    x = Placeholder("x", local.shape, local.dtype)
    y = redistribute(x, sizes, source, target, position)
    lowering = Lowering([y])
    port = lowering.access(x)
    program = Program(position, lowering.instructions, {}, port, {}, {}, {"y": lowering.access(y)}, [])
    assign_offsets(program)
    executor = CpuExecutor(program, world(), compiled=False)
    executor.arena.array(port)[...] = local
    executor.run()
    return executor.arena.array(program.outputs["y"])


def check(sizes, mesh, source, target):
    position = Position.of_rank(mesh, sw.rank())
    terms = list(position.group(axes_of(source, PARTIAL)))
    parts = np.random.default_rng(0).integers(-99, 99, (len(terms), *sizes)).astype(np.float32)
    local = parts[terms.index(position)][box_slices(position.box(sizes, source))]
    results = world().gather(moved(local, sizes, source, target, position))
    total = sum(results[peer.rank] for peer in position.group(axes_of(target, PARTIAL)))
    expected = parts.sum(0)[box_slices(position.box(sizes, target))]
    np.testing.assert_array_equal(total, expected, err_msg=f"{sizes} on {mesh}: {source} to {target}")


for space in space_meshes(sw.world_size()):
    mesh = (1, *space)
    for source, target in itertools.product(layouts_over(mesh, REPLICATED, range(PARTIAL, 2)), repeat=2):
        check((7, 2), mesh, source, target)
mesh = (1, sw.world_size())
for source, target in itertools.product(layouts_over(mesh, REPLICATED, range(PARTIAL, 2)), repeat=2):
    check((3, 300_001), mesh, source, target)
print("done", world().hosts)
