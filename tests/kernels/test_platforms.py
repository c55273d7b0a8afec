"""Finding platforms by name, and their batch-invariant variants."""

import dataclasses

import pytest

from stepgraph.kernels import batch_invariant_reference, platforms
from stepgraph.kernels.platforms import (
    Platform,
    find_platform,
    is_batch_invariant,
    register_batch_invariant,
    register_platform,
    registered_platforms,
)
from tests.kernels.steps import kernels

OPTIONAL = {
    "store_and_attend_quantized",
    "store_and_attend_gated",
    "store_and_attend_with_sinks",
    "attend_shared_kv",
}
REPLACED = {"project", "add_and_project", "store_and_attend", *OPTIONAL}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(platforms, "_registered", {"torch": Platform()})
    monkeypatch.setattr(platforms, "_batch_invariant_variants", {})


def differences(first, second):
    return {name for name, value in vars(first).items() if value != getattr(second, name)}


def test_triton_has_a_kernel_for_every_operation():
    assert differences(kernels(), Platform()) == set(vars(Platform())) - {"device"}


def test_tritons_batch_invariant_variant_has_kernels_of_its_own():
    name = register_batch_invariant("triton")
    assert name == "triton, batch-invariant"  # stored KV connector keys depend on it
    assert is_batch_invariant(name)
    assert not is_batch_invariant("triton")
    variant = find_platform(name)
    assert differences(variant, kernels()) == REPLACED
    assert variant.project is not batch_invariant_reference.project


def test_a_users_batch_invariant_variant_runs_the_references():
    mine = dataclasses.replace(kernels(), device="cpu")
    register_platform("mine", mine)
    variant = find_platform(register_batch_invariant("mine"))
    assert differences(variant, mine) == REPLACED | {"adapt", "attend", "attend_with_sinks"}
    assert all(getattr(variant, operation) is None for operation in OPTIONAL)
    for operation in differences(variant, mine) - OPTIONAL:
        assert getattr(variant, operation) is getattr(batch_invariant_reference, operation)
    assert registered_platforms() == {"mine": mine}  # what workers are sent


def test_a_name_has_one_platform():
    register_platform("mine", Platform(device="cpu"))
    register_platform("mine", Platform(device="cpu"))
    for name in ("mine", "torch", "triton"):
        with pytest.raises(ValueError, match="is taken"):
            register_platform(name, Platform(device="xpu"))
