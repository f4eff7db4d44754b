"""Small models, and random plans for any model."""

import copy
import itertools
import math
from dataclasses import replace

import numpy as np
from msgspec.structs import asdict, fields

import shardwright as sw
from shardwright.api.request import Request, analyse
from shardwright.costmodel.cluster import Cluster, Level
from shardwright.costmodel.cluster_text import cluster_text
from shardwright.frontends.decoders import Decoder
from shardwright.frontends.presets import gpt
from shardwright.planner.plan import record
from shardwright.planner.plan.schema import PlanRecord
from shardwright.planner.problem.fixing import divisors, space_meshes
from shardwright.program.pipeline import Pipeline
from shardwright.program.sharding import Block, Recompute, Sharding, Storage
from shardwright.program.staging import uncuttable
from shardwright.runtime.job.world import world
from shardwright.strategies.layout import PARTIAL, REPLICATED
from shardwright.strategies.redistribute import Move, steps
from shardwright.strategies.shardable import layouts_over


def cluster(devices):
    """Fixed rates, like a server core's, so that tests do not depend on the machine."""
    return Cluster(f"test:{devices}", devices, 1 << 40, 8e10, 2e10, 1.5e10, 2e-6, (Level("all", devices, 5e9, 4e-5),))


def cluster_file(folder, devices):
    path = folder / "cluster.toml"
    path.write_text(cluster_text(cluster(devices), "Fixed rates"))
    return path


def two_hosts(devices, bandwidth, latency):
    """The same cores in two halves, with a slower link between them."""
    alike, half = cluster(devices), max(x for x in divisors(devices) if x <= devices // 2)
    return replace(alike, levels=(alike.levels[0]._replace(size=half), Level("network", devices, bandwidth, latency)))


def tiny_gpt(layers=2, width=32, heads=4, rows=8, length=16, vocabulary=64):
    """With dropout and a tied head."""
    ids = np.random.default_rng(0).integers(0, vocabulary, (rows, length))
    return Decoder(gpt(layers, width, heads, vocabulary=vocabulary, length=length)), (ids, ids)


def search_for(model, inputs, ranks, machines=None, **options):
    request = Request(**options)
    return analyse(model, inputs, request, with_weights=False).search(request, machines or cluster(ranks))


def meshes_of(ranks, most_axes=3):
    return [mesh for axes in range(1, most_axes + 1) for mesh in space_meshes(ranks, axes)]


def options_of(graph, mesh, joints=False):
    """Every choice for every op, shared layout and parameter, listed without the planner."""
    batch = graph.timing(mesh).batch

    def layouts(owner, entries):
        return layouts_over(mesh, graph.factor_number(owner, batch), [REPLICATED, *entries])

    def factors(value):
        return range(len(graph.factoring.sizes(value)))

    def storages(value):
        every = layouts(value, factors(value))
        if value not in graph.trained or value in graph.row_sparse:
            return [Storage(x, x) for x in every]
        nested = [(a, b) for a in every for b in every if all(step.move is Move.SLICE for step in steps(a, b))]
        return [Storage(*pair, deferred) for pair in nested for deferred in (False, True)]

    return (
        {
            shardable: layouts(shardable.node, shardable.entries if joints else shardable.splittable)
            for shardable in graph.ops
        },
        {
            x: layouts(x, [*factors(x), *[PARTIAL] * (x in graph.trained)])
            for x in graph.readers
            if graph.has_shared_layout(x)
        },
        {value: storages(value) for value in graph.weights},
    )


def random_sharding(graph, ranks, rng, micro_batches=1, stages=None):
    """Any choice at all: of stages, their mesh and schedule, blocks and what they recompute, strategies and storage."""

    def pick(options):
        return options[rng.integers(len(options))]

    barred = {place for inside in uncuttable(graph).values() for place in inside}
    places = [place for place in range(1, len(graph.ops)) if place not in barred]
    stages = stages or pick([x for x in divisors(ranks) if x <= len(places) + 1])
    interleave = min(pick([1, 2, 3]), (len(places) + 1) // stages) if stages > 1 else 1
    pipeline = Pipeline(stages, interleave, bool(stages > 1 and graph.trained and rng.integers(2)))
    cuts = rng.choice(places, pipeline.chunks - 1, replace=False).tolist() if places else []
    bounds = sorted({0, len(graph.ops), *cuts, *(place for place in places if rng.random() < 0.15)})
    blocks = tuple(
        Block(start, stop, sum(cut <= start for cut in cuts), pick(list(Recompute)))
        for start, stop in itertools.pairwise(bounds)
    )
    mesh = (micro_batches, *pick(meshes_of(ranks // stages)))
    *chosen, storage = ({owner: pick(x) for owner, x in own.items()} for own in options_of(graph, mesh, joints=True))
    storage = {weight: x._replace(kept=rng.random() < 0.3) for weight, x in storage.items()}
    return Sharding(mesh, *chosen, storage, blocks, pipeline, pick([1, 2]))


def plan_of(graph, sharding):
    """With no predictions, since `parallelize` prices a plan again."""
    choices = asdict(record.encode(graph, sharding))
    unpriced = {field.name: None for field in fields(PlanRecord) if field.required}
    return sw.Plan(PlanRecord(**unpriced | choices | {"model": record.describe_model(graph)}))


def random_plan(model, inputs, rng, micro_batches=1, **options):
    """On the job's ranks."""
    graph = search_for(model, inputs, sw.world_size(), **options).graph
    return plan_of(graph, random_sharding(graph, sw.world_size(), rng, micro_batches))


class Function(sw.nn.Module):
    """`function(*parameters, *inputs)`. The parameters are named w.0, w.1, ..."""

    def __init__(self, function, *arrays):
        self.function = function
        self.w = [sw.nn.Parameter(np.array(array)) for array in arrays]

    def forward(self, *inputs):
        return self.function(*self.w, *inputs)


class Mlp(sw.nn.Module):
    def __init__(self, width=8, hidden=16, pairs=2):
        self.up = [sw.nn.Linear(width, hidden) for _ in range(pairs)]
        self.down = [sw.nn.Linear(hidden, width) for _ in range(pairs)]

    def forward(self, x, y):
        for up, down in zip(self.up, self.down, strict=True):
            x = x + down(sw.ops.relu(up(x)))
        return sw.ops.mse_loss(x, y)


def mlp_batch(rows=6, width=8):
    return tuple(np.random.default_rng(0).standard_normal((2, rows, width), np.float32))


def loss_and_gradients(model, inputs, **options):
    """One SGD step at rate 1, whose change of the weights is minus their gradient. It trains a copy."""
    before = model.state_dict()
    step = sw.parallelize(copy.deepcopy(model), inputs, optimizer=sw.optim.SGD(lr=1.0), **options)
    result, after = step(*inputs), step.state_dict()
    return result, {name: np.asarray(before[name]) - after[name] for name in before if after[name].dtype.kind == "f"}


def random_graph(rng, rows_apart=False):
    """A model of random ops on awkward sizes, in float64. Its tensors are (rows, a, b), and many have two readers.

    With `rows_apart`, no op couples the rows, so the model can run in micro-batches.
    """
    ops, rows, sizes = sw.ops, int(rng.integers(2, 6)), (1, 2, 3, 4, 6)
    first = (rows, *(int(rng.choice(sizes[1:])) for _ in range(2)))
    inputs = (rng.standard_normal(first), rng.integers(0, 7, first[:2]))
    recipe_seed, weights = rng.integers(1 << 30), []

    def forward(held, x, ids):
        draw, taken = np.random.default_rng(recipe_seed), iter(held)

        def weight(*shape):
            found = next(taken, None)
            if found is None:
                weights.append(rng.standard_normal(shape) * 0.7)
                return sw.nn.Parameter(weights[-1])
            return found

        def size():
            return int(draw.choice(sizes))

        def regrouped(t):
            count = t.shape[1] * t.shape[2]
            return t.reshape(rows, int(draw.choice([n for n in range(1, count + 1) if count % n == 0])), -1)

        def linear(t):
            width = size()
            return ops.linear(t, weight(width, t.shape[2]), weight(width))

        def attention(t):
            fused = ops.linear(t, weight(12, t.shape[2]))
            q, k, v = (part.reshape(rows, -1, 2, 2).transpose(1, 2) for part in ops.split(fused, 3, -1))
            mask = [None, weight(t.shape[1], t.shape[1]), x[:, None, :1, :1] < 1.5][draw.integers(3)]
            out = ops.attention(q, k, v, mask, causal=bool(draw.integers(2)), keep_prob=float(draw.choice([1, 0.7])))
            return out.transpose(1, 2).reshape(rows, -1, 4)

        def tied(t):
            table = weight(7, t.shape[2])
            return ops.tanh(t + ops.embedding(table, ids).mean(1, True)) @ table.T

        def with_earlier(t):
            other = draw.choice([i for i, earlier in enumerate(pool) if earlier.shape == t.shape])
            return [ops.add, ops.mul, ops.sub][draw.integers(3)](t, ops.sigmoid(pool[other]))

        moves = [
            linear,
            attention,
            tied,
            regrouped,
            with_earlier,
            with_earlier,
            lambda t: t.transpose(1, 2),
            lambda t: ops.gelu(t * weight(t.shape[1], 1)),
            lambda t: ops.layer_norm(t, weight(t.shape[2]), weight(t.shape[2]), eps=0.1),
            lambda t: ops.rms_norm(t, weight(t.shape[2]), eps=0.1),
            lambda t: ops.softmax(t, int(draw.integers(1, 3))),
            lambda t: ops.dropout(t, 0.3),
            lambda t: ops.tanh(t @ t.transpose(1, 2)),
            lambda t: ops.matmul(weight(t.shape[1], size()), t, transpose_a=True),
            lambda t: t - t.mean(int(draw.integers(1, 3)), True) * 0.5,
            lambda t: ops.concat([t, ops.silu(t)[:, :, :1]], 2),
            lambda t: ops.pad(t, 1, 1, 0, 0.5)[:, ::2],
            lambda t: ops.broadcast_to(t[:, :, None], (rows, t.shape[1], 2, t.shape[2])).reshape(rows, -1, t.shape[2]),
            lambda t: ops.cumsum(t, 2) * 0.5 + ops.stop_gradient(t),
            lambda t: t + ops.reduce_max(t * ops.iota(t.shape[2]), 2, True) * 0.1,
        ]
        if not rows_apart:
            moves += [
                lambda t: t * ops.tanh(t.mean(0, True)),
                lambda t: t.transpose(0, 1).reshape(t.shape),
                lambda t: ops.softmax(t, 0),
            ]
        pool = [x * weight(x.shape[2])]
        for _ in range(draw.integers(3, 9)):
            pool.append(moves[draw.integers(len(moves))](pool[-1]))
        last, side = pool[-1], pool[draw.integers(len(pool))]
        targets = ops.where(ids[:, 0] == 3, -100, ids[:, 0] % math.prod(last.shape[1:]))
        entropy = ops.cross_entropy(last.reshape(rows, -1), targets, reduction="sum")
        return {"loss": entropy + ops.square(side).mean() + 10, "last": last}

    forward([], *(sw.ops.identity(array) for array in inputs))  # a first pass draws the weights
    return Function(lambda *given: forward(given[:-2], *given[-2:]), *weights), inputs


def slices_of(step):
    """This rank's slice of each weight, by the weight's names."""
    return {shard.kept.names: shard.kept.saved for shard in step._engine.deployment.shards.weights()}


def check_copies(step):
    """Ranks that hold the same slice of a weight hold the same bits. Gives each weight's count of distinct slices."""
    counts = {}
    for names, held in slices_of(step).items():
        own = held.is_here and (held.box, held.read().tobytes())
        copies = set(filter(None, world().gather(own)))  # from the ranks of the stages that have it
        assert len(dict(copies)) == len(copies), names
        counts[names[0]] = len(copies)
    return counts
