"""A split optimizer on the user's own tree, with stacked leaves in slices, equals plain Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from pipeactor.compute.placement import Placement
from pipeactor.ir.regions import Slicing
from pipeactor.optim import SplitOptimizer
from tests.optim.harness import assert_equals_one_process, random_accumulators, random_like

SHAPES = {"blocks": {"b": (3, 4), "gain": (3,), "w": (4, 3, 6)}, "head": (4, 2)}
MODEL = random_like(
    jax.tree.map(lambda s: np.zeros(s, np.float32), SHAPES, is_leaf=lambda s: type(s) is tuple), 0
)
SLICINGS = {0: Slicing(0, (0, 2, 3)), 1: Slicing(0, (0, 2, 3)), 2: Slicing(1, (0, 2, 3))}
OWNERS = [0, 1, 0, 1, 0, 1, 1]
CLIP, ADAM = optax.clip_by_global_norm(0.5), optax.adam(0.1)


def by_path(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "w", params)


def muon(rate):
    each_layer = optax.contrib.MuonDimensionNumbers(0, 2)
    numbers = {"blocks": {"b": None, "gain": None, "w": each_layer}, "head": None}
    return optax.contrib.muon(rate, muon_weight_dimension_numbers=numbers)


def agrees(optimizer, **options):
    accumulators = random_accumulators(MODEL, 3)
    return assert_equals_one_process(
        optimizer,
        MODEL,
        [OWNERS],
        accumulators=accumulators,
        slicings=SLICINGS,
        tolerance=3e-5,
        **options,
    )


@pytest.mark.quick
def test_each_stage_has_the_state_of_its_slices_only():
    stages = agrees(optax.chain(CLIP, optax.adamw(0.1, weight_decay=0.1, mask=by_path)))
    assert len(stages.exchanges) == 1
    assert {
        k: x.shape for k, x in stages.optimizers[0].state.items() if ".mu['blocks']['w" in k
    } == {"[1][0].mu['blocks']['w'][:, 0:2]": (4, 2, 6)}
    assert not any("head" in name for name in stages.optimizers[0].state)


SAMPLE = {
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),  # it averages over the layers
    "muon on each layer, in a cond": optax.MultiSteps(muon(0.1), 2),
    "muon on stacked biases": optax.contrib.muon(0.1),
}
OTHERS = {
    "partition": optax.partition({True: optax.chain(CLIP, ADAM), False: optax.sgd(0.1)}, by_path),
    "inject": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.01, 3)),
    "clip twice": optax.chain(CLIP, optax.scale_by_adam(), CLIP, optax.sgd(0.1)),
    "noise": optax.add_noise(0.1, 0.5, key=0),
    "prodigy": optax.contrib.prodigy(estim_lr0=0.1),
    "schedule free": optax.contrib.schedule_free_sgd(0.1),
    "ema": optax.chain(optax.ema(0.9), optax.sgd(0.1)),
    "if finite": optax.apply_if_finite(optax.chain(optax.zero_nans(), ADAM), 3),
    "novograd": optax.novograd(0.1),
    "sm3": optax.sm3(0.1),
    "lars": optax.lars(0.1),
    "fromage": optax.fromage(0.1),
    "lion": optax.lion(0.1),
    "centralize": optax.chain(optax.centralize(), optax.adaptive_grad_clip(0.1), optax.sgd(0.1)),
}


@pytest.mark.parametrize(
    "name", [*SAMPLE, *(pytest.param(n, marks=pytest.mark.full) for n in OTHERS)]
)
@pytest.mark.sample("lamb", "muon on stacked biases")
def test_equals_one_process(name):
    agrees((SAMPLE | OTHERS)[name])


@pytest.mark.full
def test_slices_on_meshes():
    stages = agrees(optax.lamb(0.1), devices=2, specs=[None] * 4 + [P("model")] * 2 + [None])
    assert stages.optimizers[1].state["[0].nu['blocks']['w'][:, 2:3]"].sharding.spec == P("model")


@pytest.mark.parametrize(
    "model", [(MODEL["head"], MODEL["blocks"]["b"]), MODEL["head"]], ids=["tuple", "array"]
)
def test_a_tree_is_not_mistaken_for_the_optimizers_own_tuple(model):
    owners = [1, 0][: len(jax.tree.leaves(model))]
    assert_equals_one_process(optax.sgd(0.1, 0.9), model, [owners])


def split(optimizer):
    model = {"w": jax.ShapeDtypeStruct((32, 1024, 1024), np.float32)}
    placement = Placement(jax.devices()[:1])
    slicings = {0: Slicing(0, (0, 1, 32))}
    return SplitOptimizer(optimizer, model, [0, 1], 0, placement, [placement.replicated], slicings)


def test_no_program_of_a_stage_needs_half_the_whole_leaf(monkeypatch):
    programs, real_compile = [], Placement.begin_compiling

    def record(*args, **options):
        programs.append(real_compile(*args, **options))
        return programs[-1]

    monkeypatch.setattr(Placement, "begin_compiling", record)
    numbers = optax.contrib.MuonDimensionNumbers(1, 2)
    each_layer = optax.contrib.scale_by_muon(weight_dimension_numbers={"w": numbers})
    split(optax.chain(CLIP, optax.add_noise(0.1, 0.5, key=0), each_layer)).compile()
    memory = [program.result().memory_analysis() for program in programs]
    assert 0 < max(each.temp_size_in_bytes for each in memory) < 16 * 2**22


def test_mixing_the_layers_of_a_large_leaf_is_refused_with_a_remedy():
    optimizer = optax.stateless_with_tree_map(lambda update, _: jnp.cumsum(update, 0))
    with pytest.raises(ValueError, match=r"`cumsum`.*params\['w'\].*axis 0.*optax\.partition"):
        split(optimizer)
