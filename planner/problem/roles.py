"""What data, tensor, context and expert parallelism mean for any graph: which factors an op may cut along such an axis.

The batch is the first input's leading factor. *Rows* are the other factors that a matmul with a weight does not share
with that weight: a sequence, or an image's height. The *stream* is the rest of what crosses between blocks.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardwright.costmodel.moves import nested_cuts
from shardwright.graph.ir import Value
from shardwright.graph.ops.attention import RING
from shardwright.graph.ops.caching import cached
from shardwright.graph.ops.experts import ALL_TO_ALL
from shardwright.graph.signature import Kind
from shardwright.planner.problem.fixing import Fix, Role
from shardwright.planner.problem.folding import Folding
from shardwright.planner.problem.space import Space
from shardwright.strategies.factors import Factor, FactorMap
from shardwright.strategies.layout import PARTIAL, REPLICATED
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph

_SLIGHT = 256
_LEAST_RING = 2048  # keys. With fewer, attention is too small a part of a step for the search to try a ring


def weight_factors(graph: ShardableGraph, shardable: ShardableOp) -> set[int]:
    """A matmul's or a look-up's factors that are its weights'."""
    node = shardable.node
    slots = range(len(node.op.operands)) if Kind.LOOKED_UP in shardable.factors.kinds else node.op.half_operands
    weights = (
        x for x, slot in zip(shardable.operands, node.slots, strict=True) if slot in slots and x.root in graph.weights
    )
    return {f for operand in weights for f in operand.factors if f is not None}


def expert_factors(shardable: ShardableOp) -> list[int]:
    return [
        f for f, kind in enumerate(shardable.factors.kinds) if kind is Kind.LOOKED_UP and shardable.node.op.multiplies
    ]


class Roles:
    def __init__(self, folding: Folding) -> None:
        self.folding, self.graph = folding, folding.graph
        self._spaces: dict[Hashable, Space] = {}
        self._arrays: dict[Hashable, np.ndarray] = {}

    @cached_property
    def _distinct(self) -> list[ShardableOp]:
        return [owner for role, owner in self.folding.variables if role == "op"]

    @cached_property
    def _repeated(self) -> set[int]:
        """Where there are such blocks, they are the layers that a user means to recompute."""
        return {span.like for span in self.folding.spans if span.like != span.start}

    @cached_property
    def rows(self) -> set[Factor]:
        found: set[Factor] = set()
        for shardable in self._distinct:
            if shardable.node.op.multiplies and (own := weight_factors(self.graph, shardable)):
                classes = self.graph.factoring.classes(shardable.node)
                found.update(classes[f] for f in shardable.splittable if f not in own)
        return found - {self.graph.batch}

    @cached_property
    def _stream(self) -> set[Factor]:
        crossing = (root for roots in self.folding.crossing for root in roots)
        return (
            {factor for root in crossing for factor in self.graph.factoring.classes(root)}
            - self.rows
            - {self.graph.batch}
        )

    @cached_property
    def usable(self) -> set[Role]:
        uses: dict[Role, object] = {"context": self.rows, "expert": any(map(expert_factors, self._distinct))}
        uses["ring"] = any(joint.method == RING for x in self._distinct for joint in x.factors.joints)
        return {"data", "tensor", *(role for role, found in uses.items() if found)}

    def _options(self, shardable: ShardableOp, roles: Sequence[Role], fix: Fix) -> np.ndarray:
        """An op with a joint cut does not also cut its experts alone, nor a ring its queries."""
        per_axis = [self._with_joints(shardable, x, fix, self._entries(shardable, x, fix.sequence)) for x in roles]
        found, factors = self._product(per_axis), shardable.factors
        if not factors.joints:
            return found
        method, first, second, _ = factors.joints[0]
        if (key := (id(found), len(factors.sizes), factors.joints)) not in self._arrays:
            is_mixed = (found >= len(factors.sizes)).any(1) & (found == (first if method == RING else second)).any(1)
            self._arrays[key] = found if is_mixed.all() else found[~is_mixed]
        return self._arrays[key]

    def _with_joints(self, shardable: ShardableOp, role: Role, fix: Fix, plain: list[int]) -> list[int]:
        factors, classes = shardable.factors, self.graph.factoring.classes(shardable.node)
        joints = dict(enumerate(factors.joints, len(factors.sizes)))
        if not joints or role in ("data", "none"):
            return plain
        if factors.joints[0].method == RING:
            number, joint = next(iter(joints.items()))
            if role == "ring" or (role == "context" and fix.ring):
                return [number] if role == "ring" else [f for f in plain if f != joint.first] or plain
            is_offered = role in ("any", "model", "context") and factors.sizes[joint.second] >= _LEAST_RING
            return [*plain, number] if is_offered and fix.ring is None else plain
        of_batch = [number for number, x in joints.items() if classes[x.first] is self.graph.batch]
        of_rows = [number for number in joints if number not in of_batch]
        own = {"any": list(joints), "expert": of_batch}.get(role, of_rows)
        if role == "tensor" and fix.expert_tensor is not None:
            within = [f for f in plain if factors.kinds[f] is Kind.SUMMED][-1:]
            plain, own = (within or plain, []) if fix.expert_tensor > 1 else (expert_factors(shardable), own)
        if fix.dispatch == ALL_TO_ALL:
            return [f for f in plain if f not in expert_factors(shardable)] + own or plain
        return plain if fix.dispatch else plain + own

    def _entries(self, shardable: ShardableOp, role: Role, sequence: str | None) -> list[int]:
        classes, own = self.graph.factoring.classes(shardable.node), weight_factors(self.graph, shardable)
        batch = [f for f in shardable.splittable if classes[f] is self.graph.batch][:1]
        rows = [f for f in shardable.splittable if classes[f] in self.rows and f not in own]
        others = [f for f in shardable.splittable if classes[f] is not self.graph.batch and f not in rows]
        inner = [f for f in others if classes[f] not in self._stream]
        is_attention = shardable.node.op.multiplies and not own
        found: list[int] = []
        if role in ("any", "model"):
            found = [REPLICATED, *(f for f in shardable.splittable if role == "any" or f not in batch)]
        elif role in ("data", "expert"):
            found = (role == "expert" and expert_factors(shardable)) or batch
        elif role in ("ring", "context"):  # attention may swap its rows for heads, and so may what lies around it
            found = [*rows, *(inner if rows and not own else ())] if rows or not is_attention else others
        elif role == "tensor" and (own or is_attention or shardable.node.op is cached):
            found = [f for f in others if f in own or not own]
            found += [REPLICATED, *(rows if sequence != "off" else ())] if own and self._is_slight(shardable) else []
        elif role == "tensor":
            along_rows = rows if sequence != "off" else []
            found = (
                along_rows
                if sequence == "on" and along_rows and len(inner) < len(others)
                else [REPLICATED, *inner, *along_rows]
            )
        return found or [REPLICATED]

    def _is_slight(self, shardable: ShardableOp) -> bool:
        """Whether a matmul's weight is too small beside its block's largest to be worth cutting, as a router's is."""
        span, graph = self.folding.spans[self.folding.block_of(shardable)], self.graph

        def size(one: ShardableOp) -> int:
            return sum(x.root.size for x in one.operands if x.root in graph.weights)

        return _SLIGHT * size(shardable) < max(map(size, graph.ops[span.start : span.stop]))

    def _product(self, per_axis: Sequence[Sequence[int]]) -> np.ndarray:
        if (key := tuple(map(tuple, per_axis))) not in self._arrays:
            self._arrays[key] = np.array(list(itertools.product(*per_axis)), np.int64)
        return self._arrays[key]

    def _shared_layout(self, root: Value, roles: Sequence[Role], options: Sequence[np.ndarray]) -> np.ndarray:
        """Along an axis with one use, a shared layout is cut only as its maker or a reader may be."""
        graph, trained = self.graph, root in self.graph.trained
        if not trained and root in graph.weights:
            return self._product([[REPLICATED]] * len(roles))
        ends: list[tuple[ShardableOp, FactorMap, int | None]] = [
            (x, x.operands[i].factors, i) for x, i in graph.readers[root]
        ]
        ends += [(maker[0], maker[0].factors.outputs[maker[1]], None)] if (maker := graph.makers.get(root)) else []
        per_axis = []
        for axis, role in enumerate(roles):
            cut = list(range(len(graph.factoring.sizes(root))))
            if role not in ("any", "model"):
                entries = (tuple({*options[self.folding.of_op[x]][:, axis].tolist()}) for x, _, _ in ends)
                seen = [(mapped, x.factors.seen_by(own, i)) for (x, mapped, i), own in zip(ends, entries, strict=True)]
                cut = [f for f in cut if any(mapped[f] in own for mapped, own in seen)]
            per_axis.append([REPLICATED] if role == "none" else [REPLICATED, *[PARTIAL] * trained, *cut])
        return self._product(per_axis)

    def _storage(self, parameter: Value, roles: Sequence[Role], zero: int | None) -> np.ndarray:
        """A row-sparse table is stored as its state is: fetching the other ranks' shares would move all of it."""
        graph, sizes = self.graph, self.graph.factoring.sizes(parameter)
        apart = parameter in graph.trained and parameter not in graph.row_sparse
        is_expert = any(
            set(expert_factors(x)) & set(x.operands[i].factors) for x, i in graph.readers.get(parameter, ())
        )
        key = (sizes, apart, is_expert, tuple(roles), zero)
        if key not in self._arrays:
            whole, weights = [(REPLICATED, REPLICATED)], [(f, f) for f in range(len(sizes))]
            largest = sorted(sorted(range(len(sizes)), key=lambda f: -sizes[f])[:2])
            states = [(REPLICATED, f) for f in largest if apart]
            staged = [whole, states, states, [(f, f) for f in largest]][zero or 0] or whole
            # Where a vector is cut for its reader, no factor is left for ZeRO.
            staged = staged + whole if len(sizes) == 1 and "tensor" in roles and zero else staged

            def pairs(role: Role) -> list[tuple[int, int]]:
                if role == "none":
                    return whole
                if role == "tensor" or (role == "expert" and is_expert):
                    return whole + weights + (states if zero is None else [])
                by_experts = weights[:1] if is_expert and role in ("ring", "context") else []
                if zero is None:
                    cut = weights if role in ("any", "model") else [(f, f) for f in largest]
                    return list(dict.fromkeys(whole + cut + states + by_experts))
                return list(dict.fromkeys(staged + by_experts))

            weight, state = np.array(list(itertools.product(*map(pairs, roles))), np.int64).transpose(2, 0, 1)
            rows = np.hstack([weight, state])[(nested_cuts(weight, state, REPLICATED) == state).all(1)]
            flags = {1: [1], 2: [0], 3: [0]}.get(zero or 0, [0, 1]) if apart else [0]
            self._arrays[key] = np.vstack([np.column_stack([rows, np.full(len(rows), flag)]) for flag in flags])
        return self._arrays[key]

    def space(self, roles: Sequence[Role], fix: Fix) -> Space:
        if (
            key := (tuple(roles), fix.zero, fix.sequence, fix.recompute, fix.ring, fix.dispatch, fix.expert_tensor)
        ) not in self._spaces:
            options: list[np.ndarray] = []
            for number, (role, owner) in enumerate(self.folding.variables):
                if role == "op":
                    options.append(self._options(owner, roles, fix))
                elif role == "shared":
                    options.append(self._shared_layout(owner, roles, options))
                elif role == "storage":
                    options.append(self._storage(owner, roles, None if owner in self.folding.caches else fix.zero))
                else:
                    is_spared = fix.recompute == "full" and self._repeated and owner.like not in self._repeated
                    levels = replace(fix, recompute="none").levels if is_spared else fix.levels
                    options.append(np.array(self.folding.distinct_levels(number, levels))[:, None])
            self._spaces[key] = Space(self.folding, len(roles), options)
        return self._spaces[key]
