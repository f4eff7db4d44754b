"""A sharding as plain data and back. `docs/plans.md` describes the form."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.graph.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.planner.problem import Problem, Variable
from shardwright.program.sharding import Sharding, Storage
from shardwright.strategies.layout import PARTIAL, REPLICATED, Layout
from shardwright.strategies.sites import Site, Sites, cuts_per_dimension

_WORDS = {REPLICATED: "replicated", PARTIAL: "partial"}


def describe_model(sites: Sites) -> dict[str, Any]:
    """What a plan must agree with. The digest covers every sharded op and parameter, with its shapes."""
    ops = [(site.name, site.factors.sizes) for site in sites.sites if not site.is_result]
    weights = [(weight.name, weight.value.shape) for weight in sites.model.weights]
    return {
        "inputs": [list(value.shape) for value in sites.model.inputs.values()],
        "parameters": sum(weight.value.size for weight in sites.model.weights),
        "digest": hashlib.sha256(repr((ops, weights)).encode()).hexdigest()[:16],
    }


def factor_names(labels: Sequence[str]) -> list[str]:
    """A label that was refined into several factors numbers them: n.0, n.1."""
    return [f"{x}.{labels[:i].count(x)}" if labels.count(x) > 1 else x for i, x in enumerate(labels)]


def _words(layout: Layout, names: Sequence[str]) -> list[str]:
    return [_WORDS.get(entry) or names[entry] for entry in layout[1:]]


def tensor_factor_names(sites: Sites, value: Value) -> list[str]:
    return factor_names([f"d{dim}" for dim in sites.factoring.dim_of(value)])


def _tensor_words(sites: Sites, value: Value, layout: Layout) -> list[str]:
    return _words(layout, tensor_factor_names(sites, value))


def root_name(sites: Sites, root: Value) -> str:
    if root in sites.weights:
        return sites.weights[root].name
    site, output = sites.makers[root]
    return f"{site.name}[{output}]"


def _site_entry(site: Site, assignment: Layout) -> list[str]:
    return _words(assignment, factor_names(site.factors.labels))


def _storage_entry(sites: Sites, value: Value, storage: Storage) -> dict[str, list[str]]:
    return {part: _tensor_words(sites, value, layout) for part, layout in storage._asdict().items()}


def encode(sites: Sites, sharding: Sharding) -> dict[str, Any]:
    return {
        "mesh": list(sharding.mesh[1:]),
        "micro_batches": sharding.mesh[0],
        "ops": {site.name: _site_entry(site, x) for site, x in sharding.assignments.items() if not site.is_result},
        "hubs": {root_name(sites, root): _tensor_words(sites, root, x) for root, x in sharding.hubs.items()},
        "parameters": {sites.weights[v].name: _storage_entry(sites, v, x) for v, x in sharding.storage.items()},
    }


def check_fits(sites: Sites, record: Mapping[str, Any], ranks: int) -> None:
    made_for, model = record["model"], describe_model(sites)
    if math.prod(record["mesh"]) != ranks:
        reason = f"for {math.prod(record['mesh'])} ranks, and there are {ranks}"
    elif made_for["parameters"] != model["parameters"]:
        reason = f"for a model of {made_for['parameters']:,} parameters, and this one has {model['parameters']:,}"
    elif made_for["inputs"] != model["inputs"]:
        reason = f"for inputs of shapes {made_for['inputs']}, and these have {model['inputs']}"
    elif made_for["digest"] != model["digest"]:
        reason = "for another model, or for this one with other ops (train or eval mode, loss_fn, outputs)"
    else:
        return
    raise ShardwrightError(f"the plan was made {reason}. Make a new plan, or leave out plan= to search.")


def decode(sites: Sites, problem: Problem, record: Mapping[str, Any]) -> list[int]:
    """The record's choices. Only options that the search itself could take are accepted, so they all run."""
    return [_choice(sites, variable, record) for variable in problem.variables]


def _choice(sites: Sites, variable: Variable, record: Mapping[str, Any]) -> int:
    owner = variable.owner
    if len(variable.options) == 1:
        return 0
    offered: list[Any]
    if variable.role == "site":
        name, offered = owner.name, [_site_entry(owner, option) for option in variable.options]
        entry = record["ops"].get(name)
    elif variable.role == "hub":
        name, offered = root_name(sites, owner), [_tensor_words(sites, owner, x) for x in variable.options]
        entry = record["hubs"].get(name, offered[0])  # asking for a further output adds a hub
        if owner not in sites.trained and isinstance(entry, list):
            entry = ["replicated" if word == "partial" else word for word in entry]
    else:
        name, offered = sites.weights[owner].name, [_storage_entry(sites, owner, x) for x in variable.options]
        entry = record["parameters"].get(name)
        if owner not in sites.trained and isinstance(entry, dict):
            entry = {**entry, "state": entry.get("weight")}
    if entry not in offered:
        raise ShardwrightError(
            f"the plan's entry for {name} is {entry}, which cannot be run. "
            f"Use one such as {offered[-1]}, or make a new plan."
        )
    return offered.index(entry)


def module_rows(sites: Sites, sharding: Sharding) -> list[dict[str, Any]]:
    """For each op that reads parameters: its strategy, and how its largest parameter is stored."""
    rows = []
    for site in sites.sites:
        parameters = [operand.root for operand in site.operands if operand.root in sites.weights]
        if parameters and not site.is_result:
            assignment, largest = sharding.assignments[site], max(parameters, key=lambda value: value.size)
            node = site.node
            strategy = [
                list(cuts_per_dimension(sites, x.root, site.input_layout(i, assignment), sharding.mesh))
                if x.root in sites.weights
                else list(cuts_per_dimension(sites, value, site.direct_layout(i, assignment), sharding.mesh))
                for i, (value, x) in enumerate(zip(node.inputs, site.operands, strict=True))
                if value.ndim
            ]
            weight, state = (cuts_per_dimension(sites, largest, x, sharding.mesh) for x in sharding.storage[largest])
            rows.append(
                {
                    "module": node.origin.path,
                    "op": node.op.name,
                    "strategy": strategy,
                    "weight_slices": math.prod(weight),
                    "state_slices": math.prod(state) if largest in sites.trained else 0,
                }
            )
    return rows
