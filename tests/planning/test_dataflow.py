"""Live memory, against a naive count on random graphs."""

import random

import pytest

from tfdist.planning.dataflow import Dataflow, Operation, Value, profile

ROWS = 1009


def random_flow(seed, kinds):
    chance, values, operations = random.Random(seed), [Value((ROWS, 3), 4)], []
    for _ in range(chance.randint(1, 25)):
        # The last value is always read, so that no operation is dead.
        inputs = [values[-1], *chance.choices(values, k=chance.randint(0, 2))]
        values.append(Value((ROWS, chance.randint(1, 6)), 4))
        flops = ROWS * chance.randint(0, 99)
        operations.append(Operation(chance.choice(kinds), inputs, [values[-1]], flops))
    return Dataflow(ROWS, [], operations, outputs=[values[-1]])


def naive_peak(operations):
    def held(moment):
        wanted = {v for op in operations[moment:] for v in op.inputs}
        made = [v for op in operations[:moment] for v in op.outputs if v in wanted]
        return sum(4 * value.shape[1] for value in made + operations[moment].outputs)

    return max(map(held, range(len(operations))))


@pytest.mark.parametrize("seed", range(30))
def test_the_peak_is_what_is_alive_at_once_and_dead_work_costs_nothing(seed):
    flow = random_flow(seed, ["kernel"])
    peak, flops = naive_peak(flow.operations), sum(op.flops for op in flow.operations) / ROWS
    dead = Operation("kernel", flow.operations[0].outputs, [Value((ROWS, 999), 4)], ROWS)
    flow.operations.append(dead)
    found = profile(flow)
    assert (found.activations, found.flops.per_row) == ((0, peak, 0), flops)


def test_a_chain_of_element_wise_work_is_one_kernel_with_one_result():
    found = profile(flow := random_flow(3, ["cheap"]))
    assert len(flow.operations) > 3 and found.kernels == 1
    assert found.activations.per_row == 4 * flow.outputs[0].shape[1]
    assert found.unfused_scratch > 0


def test_a_tensor_over_pairs_of_rows_grows_with_their_square():
    x, pairs, loss = Value((ROWS, 8), 4), Value((ROWS, ROWS), 4), Value((), 4)
    steps = [Operation("kernel", [x], [pairs]), Operation("reduction", [pairs], [loss])]
    assert profile(Dataflow(ROWS, [], steps, loss=[loss])).activations.per_pair == 4


def test_a_weight_that_is_read_again_is_tied_to_the_later_work():
    first, second = Value((8, 8), 4), Value((8, 8), 4)
    rows = [Value((ROWS, 8), 4) for _ in range(4)]
    weights = enumerate([first, second, first])
    steps = [Operation("kernel", [rows[i], weight], [rows[i + 1]]) for i, weight in weights]
    uses = profile(Dataflow(ROWS, [first, second], steps, outputs=rows[-1:])).uses
    assert [(use.weight, use.tied) for use in uses] == [(0, ()), (1, (0,))]


def residual_flow(blocks):
    weights, steps = [Value((8, 8), 4) for _ in range(blocks)], []
    hidden = Value((ROWS, 8), 4)
    for weight in weights:
        normal, branch, total = (Value((ROWS, 8), 4) for _ in range(3))
        steps += [
            Operation("cheap", [hidden], [normal]),
            Operation("kernel", [normal, weight], [branch]),
            Operation("cheap", [hidden, branch], [total]),
        ]
        hidden = total
    return Dataflow(ROWS, weights, steps, outputs=[hidden])


def test_a_deep_block_with_a_skip_connection_costs_what_an_early_one_does():
    few, more, most = (profile(residual_flow(blocks)) for blocks in (10, 20, 30))
    assert {use.received for use in most.uses[1:]} == {2 * 8 * 4}
    assert most.traffic.per_row + few.traffic.per_row == 2 * more.traffic.per_row
    assert most.activations == few.activations


@pytest.mark.parametrize(("kind", "arrays"), [("costly", 3), ("lengthy", 4)])
def test_a_gpu_repeats_all_but_lengthy_work_instead_of_keeping_its_result(kind, arrays):
    x, product, active, scaled, later, last = (Value((ROWS, 8), 4) for _ in range(6))
    steps = [
        Operation("kernel", [x], [product]),
        Operation(kind, [product], [active]),
        Operation("cheap", [active], [scaled]),
        Operation("kernel", [scaled], [later]),
        Operation("cheap", [later, active, product], [last]),
    ]
    found = profile(Dataflow(ROWS, [], steps, outputs=[last]))
    assert found.activations.per_row + found.gpu_surplus == arrays * 8 * 4
