import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pai_torch.nn.adam import create_adam_state, step_adam
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.mlp import BatchedMLP
from pai_torch.nn.modules import ModuleNetwork


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 3))
def test_each_member_equals_a_plain_network(sizes, num_members):
    network, generator = BatchedMLP(sizes), torch.Generator().manual_seed(0)
    weights, inputs = (
        network.initialize_weights(num_members, generator),
        torch.randn(1, 4, sizes[0], generator=generator),
    )
    for member, outputs in enumerate(network(weights, inputs)):
        values, parameters = inputs[0], [x[member] for x in network.split_weights(weights)]
        for index in range(0, len(parameters), 2):
            values = nn.functional.linear(
                values.relu() if index else values, parameters[index].T, parameters[index + 1][0]
            )
        torch.testing.assert_close(outputs, values)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)), (2,)),
        (nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 2)), (1, 3, 3)),
        (Recurrent(), (4, 2)),
    ],
)
def test_members_of_a_module_equal_its_copies_in_training(module, shape, generator):
    network = ModuleNetwork(module)
    weights, statistics = network.initialize_weights(3, generator), network.initialize_statistics(3)
    inputs = torch.randn(1, 5, *shape, generator=generator)
    outputs = network(weights, inputs, ForwardOptions(statistics, is_training=True))
    assert weights[0].equal(nn.utils.parameters_to_vector(module.parameters()))
    assert not weights[1].equal(weights[2])
    for member in range(3):
        reference = copy.deepcopy(module).train()
        nn.utils.vector_to_parameters(weights[member], reference.parameters())
        torch.testing.assert_close(outputs[member], reference(inputs[0]))
        buffers = [x for x in reference.buffers() if x.is_floating_point()]
        torch.testing.assert_close(statistics[member], torch.cat([torch.zeros(0), *buffers]))


def test_members_differ_with_bare_parameters_or_a_frozen_last_layer(generator):
    frozen = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).requires_grad_(False))
    for network in (ModuleNetwork(nn.ParameterList([torch.zeros(3)])), ModuleNetwork(frozen, is_pretrained=True)):
        weights = network.initialize_weights(2, generator)
        assert (weights[0] != weights[1]).all()
    statistics = network.initialize_statistics(2)
    network(weights, torch.ones(1, 4, 2), ForwardOptions(statistics, is_training=True))
    assert statistics.equal(network.initialize_statistics(2))


def test_pretrained_members_differ_in_the_last_layer_alone(generator):
    weights = ModuleNetwork(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), is_pretrained=True).initialize_weights(
        2, generator
    )
    assert (weights[0] == weights[1]).tolist() == [True] * 9 + [False] * 4


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (BatchedMLP([2, 4, 1], has_constant_output=True), (2,)),
        (ModuleNetwork(nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1))), (1, 3)),
    ],
)
def test_local_reparameterization_has_the_moments_of_sampled_weights(network, shape, generator):
    means, row = network.initialize_weights(1, generator), torch.randn(1, 1, *shape, generator=generator)
    stds, count = 0.2 + 0.3 * torch.rand(means.shape, generator=generator), 20_000
    options = ForwardOptions(is_training=True, generator=generator, variances=stds.square())
    local = network(means, row.expand(1, count, *shape), options)[0]
    sampled = network(means + stds * torch.randn(count, network.size, generator=generator), row)[:, 0]
    torch.testing.assert_close(local.mean(0), sampled.mean(0), atol=0.04, rtol=0)
    # Positions of a convolution share their weights, and local noise omits that correlation.
    torch.testing.assert_close(local.std(0), sampled.std(0), atol=0, rtol=0.1)


def test_adam_equals_the_library_optimizer(generator):
    parameter = torch.randn(2, 5, generator=generator, requires_grad=True)
    state = create_adam_state(parameter.detach().clone())
    optimizer = torch.optim.Adam([parameter], 0.1, (0.9, 0.99))
    for step in range(5):
        parameter.grad = torch.randn(2, 5, generator=generator)
        optimizer.step()
        step_adam(state, parameter.grad, step, 0.1)
    torch.testing.assert_close(state["weights"], parameter.detach())
