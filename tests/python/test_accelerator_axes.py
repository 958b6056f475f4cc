"""Context and expert parallelism on accelerators; devices.py says which."""

import dataclasses

import pytest
import reference
from devices import accelerator, on_accelerators
from test_accelerator import TOLERANCE
from test_context import IMAGING, text
from test_experts import KINDS, layers


def on_device(scenario):
    def build():
        return scenario.build().to(reference.DEVICE)

    return dataclasses.replace(scenario, build=build, tolerance=max(TOLERANCE, scenario.tolerance))


@on_accelerators(4)
@pytest.mark.parametrize("options", [{"context": 4}, {"context": 2, "stage": 1}], ids=str)
def test_ranks_share_a_volume(options, simulator):
    with accelerator(simulator):
        on_device(IMAGING).check(**options)


@on_accelerators(4)
@pytest.mark.parametrize("options", [{"context": 4}, {"context": 2, "tensor": 2}], ids=str)
def test_ranks_share_a_sequence(options, simulator):
    with accelerator(simulator):
        on_device(text()).check(**options)


@on_accelerators(4)
@KINDS
@pytest.mark.parametrize(
    "options",
    [
        {"experts": 4},
        {"experts": 2},
        {"experts": 4, "offload": "host"},
        {"experts": 2, "pipeline": 2},
    ],
    ids=str,
)
def test_tokens_travel_to_their_experts(kind, options, simulator):
    with accelerator(simulator):
        on_device(layers(kind)).check(**options)
