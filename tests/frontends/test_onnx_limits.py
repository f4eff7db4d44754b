"""An ONNX file reads nothing outside its folder, wherever it keeps a tensor, and cannot stand for an endless graph."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import shardwright as sw

X = np.zeros(2, np.float32)
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
PLACES = ["initializer", "sparse", "attribute", "sparse attribute", "function", "default", "branch", "sparse in branch"]


def graph_of(nodes, output, inputs=(), **more):
    x, y = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, [2]) for x in names] for names in (inputs, [output]))
    return helper.make_graph(nodes, "graph", x, y, **more)


def saved(folder, nodes, functions=(), **more):
    """A model that adds w to its input."""
    graph = graph_of([*nodes, helper.make_node("Add", ["x", "w"], ["y"])], "y", ["x"], **more)
    model = helper.make_model(graph, opset_imports=OPSETS, functions=functions)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def with_external_tensor(folder, place, location):
    name = "v" if "branch" in place else "w"
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[2], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(2)), [2])
    held = {"sparse_initializer": [sparse]} if "sparse" in place else {"initializer": [tensor]}
    constant = helper.make_node(
        "Constant", [], ["w"], **{"sparse_value": sparse} if "sparse" in place else {"value": tensor}
    )
    if "branch" in place:
        branch = graph_of([helper.make_node("Identity", ["v"], ["u"])], "u", **held)
        yes = helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True)))
        return saved(folder, [yes, helper.make_node("If", ["yes"], ["w"], then_branch=branch, else_branch=branch)])
    if place in ("function", "default"):
        function = helper.make_function("own", "F", [], ["w"], [constant], OPSETS)
        if place == "default":
            function.attribute_proto.append(helper.make_attribute("held", tensor))
            function.node[0].attribute[0].ClearField("t")
            function.node[0].attribute[0].ref_attr_name = "held"
        return saved(folder, [helper.make_node("F", [], ["w"], domain="own")], [function])
    return saved(folder, [constant]) if "attribute" in place else saved(folder, [], **held)


def run(file):
    return sw.parallelize(file, (X,), device="numpy")(X)


@pytest.mark.parametrize("place", PLACES)
def test_no_tensor_is_read_from_outside_the_folder(tmp_path, place):
    (folder := tmp_path / "model").mkdir()
    for where in (tmp_path, folder):
        np.float32([3, 4]).tofile(where / "data")
    (folder / "link").symlink_to(tmp_path / "data")
    (folder / "up").symlink_to(tmp_path)
    assert run(with_external_tensor(folder, place, "data")).tolist() == [3, 4]
    for location in ("../data", str(tmp_path / "data"), "link", "up/data", "\0"):
        with pytest.raises(sw.ShardwrightError, match="outside its folder"):
            run(with_external_tensor(folder, place, location))


@pytest.mark.timeout(60)
def test_pipes_and_huge_files_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with pytest.raises(sw.ShardwrightError, match="not a regular file"):
        run(tmp_path / "pipe.onnx")
    with pytest.raises(sw.ShardwrightError, match="is missing"):
        run(with_external_tensor(tmp_path, "initializer", "pipe.onnx"))
    os.truncate(tmp_path / "model.onnx", 3 << 30)
    with pytest.raises(sw.ShardwrightError, match="limit of 2,048 MiB"):
        run(tmp_path / "model.onnx")


def chain(folder, levels, calls, last="Identity"):
    """Functions of which each calls the next so many times."""

    def call(level, source, result):
        op = f"F{level}" if level < levels else last
        return onnx.NodeProto(op_type=op, input=[source], output=[result], domain="" if op == "Identity" else "own")

    bodies = ([call(level + 1, f"t{n}", f"t{n + 1}") for n in range(calls)] for level in range(levels))
    functions = [helper.make_function("own", f"F{n}", ["t0"], [f"t{calls}"], x, OPSETS) for n, x in enumerate(bodies)]
    return saved(folder, [call(0, "x", "w")], functions)


@pytest.mark.timeout(60)
def test_functions_that_stand_for_too_much(tmp_path):
    assert run(chain(tmp_path, 64, 1)).tolist() == [0, 0]
    for levels, calls in [(65, 1), (3000, 1), (40, 2)]:
        with pytest.raises(sw.ShardwrightError, match="limit of 1,000,000 nodes, or that of 64 levels"):
            run(chain(tmp_path, levels, calls))
    with pytest.raises(sw.ShardwrightError, match="F0 calls itself"):
        run(chain(tmp_path, 3, 1, last="F0"))
