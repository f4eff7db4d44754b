"""Batch norm, scatters, segments and random numbers under random plans, against NumPy by hand."""

import sys

import numpy as np
from support.models import Function, loss_and_gradients, random_plan

import shardwright as sw

ops, rng, rounds, device = sw.ops, np.random.default_rng(sw.world_size()), int(sys.argv[1]), sys.argv[2]


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-11)


def under_a_random_plan(model, inputs, micro_batches=1, **options):
    plan = random_plan(model, inputs, rng, micro_batches, optimizer=sw.optim.SGD(), **options)
    return loss_and_gradients(model, inputs, plan=plan, device=device, **options)


def normalising(shape):
    """A model, its batch, and the loss and the fall of each parameter in one step."""
    x, mix = rng.standard_normal((2, *shape))
    weight, bias, mean, variance = rng.random((4, shape[1])) + 0.5

    def forward(shift, weight, bias, mean, variance, x, mix):
        return (ops.batch_norm(x + shift * mix, weight, bias, mean, variance, training=True) * mix).sum()

    model = Function(forward, np.zeros(()), weight, bias, mean, variance)
    model.w[3].requires_grad = model.w[4].requires_grad = False
    rows, mixed = (np.moveaxis(array, 1, -1).reshape(-1, shape[1]) for array in (x, mix))

    def unit(rows):
        return (rows - rows.mean(0)) / np.sqrt(((rows - rows.mean(0)) ** 2).mean(0) + 1e-5)

    by_shift = (unit(rows + 1e-30j * mixed) * weight * mixed).sum().imag * 1e30  # a complex step is exact
    falls = [by_shift, (unit(rows) * mixed).sum(0), mixed.sum(0)]
    falls += [0.1 * (mean - rows.mean(0)), 0.1 * (variance - rows.var(0, ddof=1))]
    return model, (x, mix), ((unit(rows) * weight + bias) * mixed).sum(), falls


def check_batch_norm(shape, data_parallel):
    model, inputs, loss, falls = normalising(shape)
    if data_parallel:
        result, found = loss_and_gradients(model, inputs, plan="data", device=device)
    else:
        result, found = under_a_random_plan(model, inputs)
    for own, wanted in zip([result.loss, *found.values()], [loss, *falls], strict=True):
        close(own, wanted)


def check_micro_batches_are_refused():
    model, inputs, _, _ = normalising((4, 2))
    try:
        loss_and_gradients(model, inputs, micro_batches=2, device=device)
    except sw.ShardwrightError as error:
        assert "batch_norm" in str(error) and "micro_batches=1" in str(error), error
    else:
        raise AssertionError("batch norm ran in micro-batches")


def check_sums(micro_batches):
    """The table's rows are refined into (2, 3), so a rank's rows need not be neighbours."""
    table, rows, mix = rng.standard_normal((6, 4)), rng.standard_normal((5, 4)), rng.standard_normal((2, 3, 4))
    ids, weight = rng.integers(0, 6, 5), rng.standard_normal(4)

    def forward(table, weight, counts, rows, ids):
        added = ops.tensor_scatter(table, ids, rows * weight, "add")
        summed = ops.unsorted_segment_sum(rows * weight, ids - 1, 6)
        if micro_batches == 1:
            ops.scatter_sub(counts, ids, rows * weight)
        return ((added + summed).reshape(2, 3, 4) * mix).sum()

    model = Function(forward, table, weight, np.zeros((6, 4)))
    model.w[2].requires_grad = False
    result, falls = under_a_random_plan(model, (rows, ids), micro_batches)
    hits, flat = (ids[:, None] == np.arange(6)) * 1.0, mix.reshape(6, 4)
    both = hits + (ids[:, None] - 1 == np.arange(6))
    close(result.loss, ((table + both.T @ (rows * weight)) * flat).sum())
    close(falls["w.0"], flat)
    close(falls["w.1"], (both @ flat * rows).sum(0))
    close(falls["w.2"], hits.T @ (rows * weight) * (micro_batches == 1))


def check_choices():
    """Each element of these results is one input's, which gets its gradient."""
    table, rows = rng.standard_normal((2, 6, 4))
    ids, elements = rng.integers(0, 6, 6), rng.integers(0, 6, (6, 4))

    def forward(table, rows, ids, elements):
        results = [
            ops.tensor_scatter(table, ids, rows),
            ops.scatter_elements(table, elements, rows, 0, "min"),
            ops.maximum(ops.unsorted_segment_max(rows, ids, 6), table),
            ops.gather_elements(rows, elements),
            ops.sort(rows, 0)[0],
        ]
        stacked = ops.stack([x.reshape(2, 3, 4) for x in results])
        return {"loss": ops.square(stacked).sum() / 2, "all": stacked}

    updated, least, largest = table.copy(), table.copy(), table.copy()
    for index, row in zip(ids, rows, strict=True):
        updated[index] = row
    np.minimum.at(least, (elements, np.arange(4)), rows)
    np.maximum.at(largest, ids, rows)
    wanted = np.array([updated, least, largest, np.take_along_axis(rows, elements, 0), np.sort(rows, 0)])
    result, grads = under_a_random_plan(Function(forward, table, rows), (ids, elements), outputs=["all"])
    np.testing.assert_array_equal(result.outputs["all"].reshape(wanted.shape), wanted)
    for source, grad in zip((table, rows), grads.values(), strict=True):
        close(grad, source * (source[..., None] == wanted.ravel()).sum(-1))


def check_random_numbers(micro_batches):
    def forward(weight, ones):
        noise = ops.stack([ones * weight * make((5, 6), 3, 4) for make in (ops.uniform_real, ops.standard_normal)], 1)
        return {"loss": noise.reshape(5, 2, 2, 3).sum(), "noise": noise}

    model, ones = Function(forward, np.ones(6, np.float32)), np.ones((5, 6), np.float32)
    result, _ = under_a_random_plan(model, (ones,), micro_batches, outputs=["noise"])
    np.testing.assert_array_equal(result.outputs["noise"][:, 0], ops.uniform_real((5, 6), 3, 4))
    np.testing.assert_allclose(result.outputs["noise"][:, 1], ops.standard_normal((5, 6), 3, 4), atol=1e-6)


check_batch_norm((5, 2), data_parallel=True)
check_batch_norm((2, 2), data_parallel=True)
check_micro_batches_are_refused()
for number in range(rounds):
    check_batch_norm((2, 3, 4), data_parallel=False)
    check_sums(1 + number % 2)
    check_choices()
    check_random_numbers(1 + number % 2)
print("done")
