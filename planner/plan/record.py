"""A sharding as the names that a plan records, and back."""

import hashlib
import itertools
from collections.abc import Sequence

from shardwright.common.errors import ShardwrightError
from shardwright.common.schemas import plain
from shardwright.graph.ir import Node, Value
from shardwright.planner.plan.schema import BlockEntry, ModelIdentity, PlanRecord, ShardingRecord, StorageEntry
from shardwright.program.pipeline import Pipeline
from shardwright.program.sharding import Block, Recompute, Sharding, Storage
from shardwright.program.staging import uncuttable
from shardwright.strategies.layout import PARTIAL, REPLICATED, Layout, settled
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.redistribute import Move, steps
from shardwright.strategies.shardable import ShardableGraph

_WORDS = {REPLICATED: "replicated", PARTIAL: "partial"}


def describe_model(graph: ShardableGraph) -> ModelIdentity:
    """What a plan must agree with. The digest covers every sharded op and parameter, with its shapes."""
    in_order = sorted(graph.ops, key=lambda shardable: shardable.node.serial)
    ops = [(shardable.name, shardable.factors.sizes) for shardable in in_order if not shardable.is_result]
    weights = [(weight.name, weight.value.shape) for weight in graph.model.weights]
    return ModelIdentity(
        inputs=[list(value.shape) for value in graph.model.inputs.values()],
        parameters=sum(weight.value.size for weight in graph.model.weights),
        digest=hashlib.sha256(repr((ops, weights)).encode()).hexdigest()[:16],
    )


def factor_names(labels: Sequence[str]) -> list[str]:
    """A label that was refined into several factors numbers them: n.0, n.1."""
    return [f"{x}.{labels[:i].count(x)}" if labels.count(x) > 1 else x for i, x in enumerate(labels)]


def entry_names(shardable: ShardableOp) -> list[str]:
    """Of an op's factors, and then of its joint cuts, such as q+k."""
    names = factor_names(shardable.factors.labels)
    return [*names, *(f"{names[x.first]}+{names[x.second]}" for x in shardable.factors.joints)]


def _word(entry: int, names: Sequence[str]) -> str:
    return _WORDS.get(entry) or names[entry]


def _words(layout: Layout, names: Sequence[str]) -> list[str]:
    return [_word(entry, names) for entry in layout[1:]]


def tensor_factor_names(graph: ShardableGraph, value: Value) -> list[str]:
    return factor_names([f"d{dim}" for dim in graph.factoring.dim_of(value)])


def _tensor_words(graph: ShardableGraph, value: Value, layout: Layout) -> list[str]:
    return _words(layout, tensor_factor_names(graph, value))


def root_name(graph: ShardableGraph, root: Value) -> str:
    if root in graph.weights:
        return graph.weights[root].name
    shardable, output = graph.makers[root]
    return f"{shardable.name}[{output}]"


def op_entry(shardable: ShardableOp, assignment: Layout) -> list[str]:
    return _words(assignment, entry_names(shardable))


def _storage_entry(graph: ShardableGraph, value: Value, storage: Storage) -> StorageEntry:
    weight, state = (_tensor_words(graph, value, layout) for layout in storage[:2])
    return StorageEntry(weight, state, bool(storage.deferred), bool(storage.kept))


def encode(graph: ShardableGraph, sharding: Sharding) -> ShardingRecord:
    return ShardingRecord(
        mesh=list(sharding.mesh[1:]),
        micro_batches=sharding.mesh[0],
        stages=sharding.pipeline.stages,
        interleave=sharding.pipeline.interleave,
        schedule="zero-bubble" if sharding.pipeline.zero_bubble else "1f1b",
        attention="stored" if graph.model.stores_scores else "fused",
        blocks=[
            BlockEntry(shardable.name, block.chunk, block.recompute)
            for block in sharding.blocks
            for shardable in graph.ops[block.start : block.start + 1]
        ],
        ops={op.name: op_entry(op, x) for op, x in sharding.assignments.items() if not op.is_result},
        shared_layouts={root_name(graph, v): _tensor_words(graph, v, x) for v, x in sharding.shared_layouts.items()},
        parameters={graph.weights[v].name: _storage_entry(graph, v, x) for v, x in sharding.storage.items()},
        matmul_pieces=sharding.matmul_pieces if sharding.matmul_pieces > 1 else None,
        offload="optimizer" if sharding.offloads else None,
    )


def check_fits(graph: ShardableGraph, record: PlanRecord, ranks: int) -> None:
    made_for, model = record.model, describe_model(graph)
    if record.ranks != ranks:
        reason = f"for {record.ranks} ranks, and there are {ranks}"
    elif made_for.parameters != model.parameters:
        reason = f"for a model of {made_for.parameters:,} parameters, and this one has {model.parameters:,}"
    elif made_for.inputs != model.inputs:
        reason = f"for inputs of shapes {made_for.inputs}, and these have {model.inputs}"
    elif made_for.digest != model.digest:
        reason = "for another model, or for this one with other ops (train or eval mode, loss_fn, outputs)"
    else:
        return
    raise ShardwrightError(f"the plan was made {reason}. Make a new plan, or leave out plan= to search.")


def decode(graph: ShardableGraph, record: ShardingRecord) -> Sharding:
    """Only choices that run are accepted."""
    mesh = (record.micro_batches, *record.mesh)
    batch = graph.timing(mesh).batch
    if mesh[0] > (batch.size if batch else 1):
        raise _cannot_run("micro_batches", mesh[0], 1)

    whole = [_WORDS[REPLICATED]] * len(record.mesh)

    def layout(
        name: str, words: list[str] | None, owner: Node | Value, names: Sequence[str], allowed: Sequence[int]
    ) -> Layout:
        offered = [{_word(x, names): x for x in (REPLICATED, *(allowed if length > 1 else ()))} for length in mesh[1:]]
        if words is None and not allowed:
            words = whole
        if words is None or len(words) != len(offered) or any(x not in y for x, y in zip(words, offered, strict=True)):
            raise _cannot_run(name, words, [list(own)[-1] for own in offered])
        return (graph.factor_number(owner, batch), *(own[x] for x, own in zip(words, offered, strict=True)))

    def of_tensor(root: Value, words: list[str], *more: int) -> Layout:
        names = tensor_factor_names(graph, root)
        return layout(root_name(graph, root), words, root, names, [*more, *range(len(names))])

    def shared_layout(root: Value) -> Layout:
        words = record.shared_layouts.get(root_name(graph, root), whole)  # a further output adds one
        found = of_tensor(root, words, PARTIAL)
        return found if root in graph.trained else settled(found)

    def storage(value: Value) -> Storage:
        name = graph.weights[value].name
        entry = record.parameters.get(name)
        if entry is None:
            raise _cannot_run(name, entry, StorageEntry(whole, whole))
        weight = of_tensor(value, entry.weight)
        if value not in graph.trained or value in graph.row_sparse:
            return Storage(weight, weight, kept=entry.kept)
        state = of_tensor(value, entry.state)
        if any(step.move is not Move.SLICE for step in steps(weight, state)):
            raise _cannot_run(name, entry, _storage_entry(graph, value, Storage(weight, weight)))
        return Storage(weight, state, entry.deferred, entry.kept)

    pipeline = Pipeline(record.stages, record.interleave, record.schedule == "zero-bubble" and bool(graph.trained))
    return Sharding(
        mesh,
        {x: layout(x.name, record.ops.get(x.name), x.node, entry_names(x), x.entries) for x in graph.ops},
        {root: shared_layout(root) for root in graph.readers if graph.has_shared_layout(root)},
        {value: storage(value) for value in graph.weights},
        _blocks(graph, record.blocks, pipeline),
        pipeline,
        record.matmul_pieces or 1,
        record.offload is not None,
    )


def _cannot_run(name: str, entry: object, example: object) -> ShardwrightError:
    entry, example = "missing" if entry is None else plain(entry), plain(example)
    return ShardwrightError(
        f"the plan's entry for {name} is {entry}, which cannot be run. Use one such as {example}, or make a new plan."
    )


def _blocks(graph: ShardableGraph, entries: Sequence[BlockEntry], pipeline: Pipeline) -> tuple[Block, ...]:
    numbers = {shardable.name: number for shardable, number in graph.order.items()}
    entries = entries or [BlockEntry("", 0, Recompute.NONE)]
    starts, chunks = [0, *(numbers.get(x.first, -1) for x in entries[1:]), len(graph.ops)], [x.chunk for x in entries]
    in_order = len(entries) == 1 or starts == sorted(set(starts))
    if not (in_order and chunks == sorted(chunks) and set(chunks) == set(range(pipeline.chunks))):
        raise ShardwrightError(
            f"the plan's blocks are not the model's ops in order, in {pipeline.chunks} chunks from 0. Make a new plan."
        )
    blocks = tuple(Block(starts[i], starts[i + 1], x.chunk, x.recompute) for i, x in enumerate(entries))
    cuts = {block.start for earlier, block in itertools.pairwise(blocks) if earlier.chunk != block.chunk}
    for name, inside in uncuttable(graph).items():
        if not cuts.isdisjoint(inside):
            raise ShardwrightError(
                f"the plan's stages part the ops that use {name}, which must stay together. Make a new plan."
            )
    return blocks
