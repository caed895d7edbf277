"""The plans that `pa.explain` gives, which start no process and make no weights."""

import html.parser
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from benchmarks.planner_models import LLAMA_70B, SMOLLM2, WORKLOADS, Shape, llama
from tests.oracle import batch, dense, dense_params, squared_error

GIB = 1 << 30
LAYERS = [pa.Layer(dense, p) for p in dense_params(10)]
X = batch(8)[0]


def explain(work, stages=2, optimizer=optax.adamw(1e-3), **options):  # noqa: B008
    options |= {"loss": work.loss, "optimizer": optimizer, "example_targets": work.targets}
    return pa.explain(pa.Model(work.predict, init=work.init), work.x, stages, **options)


def peak(plan):
    return max(stage.peak_bytes for stage in plan.stages)


def test_the_least_memory_is_named_and_is_enough():
    work = WORKLOADS["smollm2-short"]()
    with pytest.raises(ValueError, match=r"needs .* \(optimizer .*weights ") as caught:
        explain(work, 4, memory="500MiB")
    least = int(re.search(r"memory='(\d+)MiB'", str(caught.value))[1])
    plan = explain(work, 4, memory=f"{least}MiB")
    assert (least - 16) << 20 < peak(plan) <= least << 20
    count = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(work.init, None)))
    assert sum(s.memory["optimizer"] for s in plan.stages) == pytest.approx(8 * count, rel=1e-4)


def test_long_sequences_fit_a_third_of_what_they_take_when_all_is_kept():
    work, options = llama(SMOLLM2, 8, 2048), {"schedule": "1f1b", "microbatches": 8}
    kept = explain(work, 4, memory="1TiB", **options)
    plan = explain(work, 4, memory=peak(kept) // 3, **options)
    assert kept.stages[0].memory["activations"] > 10 * kept.stages[0].param_bytes
    assert [stage.recomputed for stage in kept.stages] == [0] * 4
    assert peak(plan) <= peak(kept) // 3 and (plan.schedule, plan.microbatches) == ("1f1b", 8)
    assert 1 > plan.stages[0].recomputed > plan.stages[2].recomputed  # it holds more microbatches


def test_a_separate_loss_and_its_head_count_in_the_cut():
    plan = explain(llama(Shape(64, 256, 704, 4, 4, 128000), 8, 64, tied=False), schedule="1f1b")
    first, last = (stage.param_bytes - 128000 * 256 * 4 for stage in plan.stages)
    assert first > 3 * last and plan.stages[0].work == pytest.approx(0.5, abs=0.02)


def test_unequal_budgets_and_speeds_cut_in_proportion():
    work = llama(Shape(20, 1024, 3072, 8, 8, 64), 8, 16)  # with AdamW, 4.1 GiB
    small, large = explain(work, memory=["1GiB", "4GiB"]).stages
    assert small.peak_bytes <= GIB and 3 < large.param_bytes / small.param_bytes < 6
    fast, slow = explain(work, speeds=[1, 0.25], memory="1TiB").stages
    assert fast.work == pytest.approx(0.8, abs=0.03) and fast.busy == pytest.approx(slow.busy, 0.2)
    assert [len(s.leaves) for s in pa.explain(LAYERS, X, speeds=[4, 1]).stages] == [16, 4]


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.full
def test_70_billion_parameters_on_16_stages(scan):
    plan = explain(llama(LLAMA_70B, 128, 4096, tied=False, scan=scan), 16, memory="120GiB")
    assert 70e9 < sum(stage.param_bytes for stage in plan.stages) / 4 < 71e9
    assert peak(plan) <= 120 * GIB and plan.bubble < 0.25


def test_a_mesh_and_a_sharded_optimizer_divide_what_a_device_holds():
    def init(key):
        return [jax.lax.with_sharding_constraint(jnp.ones((64, 64)), jax.P("a", "b"))] * 2

    model = pa.Model(lambda ws, x: x @ ws[0] @ ws[1], init=init)
    options = {"mesh": {"a": 2, "b": 8}, "replicas": 2, "shard_optimizer": True}
    options |= {"loss": squared_error, "optimizer": optax.adam(1.0)}
    for stage in pa.explain(model, np.ones((16, 64)), 2, **options).stages:
        sizes = [stage.memory[kind] for kind in ("weights", "gradients", "optimizer")]
        assert stage.param_bytes == 64 * 64 * 4 and sizes == pytest.approx([1024] * 3, abs=2)


def test_rows_that_mix_between_layers_are_planned_as_one_microbatch():
    def fn(ws, x):
        for w in ws:
            x = jnp.tanh((x - x.mean(0)) @ w)
        return x

    model, x = (
        pa.Model(fn, [np.eye(64, dtype=np.float32)] * 12),
        np.zeros((4096, 64, 64), np.float32),
    )
    options = {"loss": squared_error, "optimizer": optax.sgd(1.0), "example_targets": x}
    assert pa.explain(model, x, 2, **options).microbatches == 1
    with pytest.raises(ValueError, match=r"no plan fits.*mix the rows.*per_microbatch"):
        pa.Trainer(model, stages=2, example=x, memory="400MiB", launcher=pa.InProcess(), **options)
    assert (
        peak(pa.explain(model, x, 2, memory="400MiB", per_microbatch=True, **options)) < 400 << 20
    )


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("6GiB", 6 * GIB),
        ("6gib", 6 * GIB),
        ("6 GB", 6 * 10**9),
        (" 1.5\u00a0Gi ", 3 * GIB // 2),
        ("800M", 8 * 10**8),
        ("6e9", 6 * 10**9),
        (6e9, 6 * 10**9),
        (np.int64(GIB), GIB),
    ],
)
def test_sizes_as_people_type_them(typed, nbytes):
    assert pa.explain(LAYERS[:1], X, 1, memory=typed).stages[0].budget_bytes == nbytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"memory": each}, ValueError, "memory must be a positive size")
            for each in ("six", "", "6,5 GB", "-1", 0, float("nan"))
        ),
        ({"memory": True}, TypeError, "memory must be bytes or a size"),
        ({"memory": ["1GiB", None]}, TypeError, r"memory\[1\] must be"),
        ({"memory": ["1GiB"] * 3}, ValueError, "memory has 3 entries.*2 stages"),
        ({"speeds": [1]}, ValueError, "speeds has 1 entries.*2 stages"),
        ({"speeds": [1, 0]}, ValueError, r"speeds\[1\] must be positive"),
        ({"speeds": [1, "fast"]}, TypeError, r"speeds\[1\] must be a number"),
        ({"speeds": 2}, TypeError, "speeds must be a list"),
        ({"mesh": {"a": 2}, "devices": 3}, ValueError, "has 2 devices.*devices=3"),
        ({"mesh": {"a": 3}, "shards": 2}, ValueError, "has 3 devices.*shards=2"),
        ({"mesh": {"a": 0}}, ValueError, r"mesh\['a'\] must be at least 1"),
        ({"mesh": ("a", "b")}, TypeError, "mesh must map names to sizes"),
        ({"memroy": 1}, TypeError, "Did you mean 'memory'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        pa.explain(LAYERS, X, 2, **options)


def test_a_plan_prints_as_a_table_and_shows_bars_in_a_notebook():
    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes).get("title")))

        def handle_data(self, data):
            texts.append(data)

    layers = [pa.Layer(lambda p, x: x * p["<script>"], {"<script>": np.float32(2)})] * 2
    plan = pa.explain(layers, X, 2, loss=squared_error, optimizer=optax.adam(1.0), memory="1GiB")
    tags, texts = [], []
    Page().feed(plan._repr_html_())
    assert "[0]['<script>']" in texts and "script" not in dict(tags)
    assert tags.count(("div", "optimizer")) == tags.count(("div", "busy")) == 2
    assert re.search(r"stage +busy +recomputed +weights +gradients +optimizer.*budget", str(plan))
    assert f"1.0 GiB\nschedule: 1f1b, 8 microbatches; bubble: {plan.bubble:.1%}" in str(plan)
