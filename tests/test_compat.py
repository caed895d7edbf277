"""A JAX that lacks a private part loses only the feature that needs it."""

import dataclasses
import functools
import gc
import re
import sys

import jax
import numpy as np
import optax
import pytest
from jax import tree_util

import pipeactor as pa
from pipeactor.core import compat
from pipeactor.transport.pulls import bulk
from tests.support import ROOT, assert_close, finished, python

pytestmark = pytest.mark.quick

VERSION = re.escape(f"JAX {jax.__version__} does not have")
BULK = np.ones((2, 1 << 17), np.float32)


async def trains(**options):
    layers = [pa.Layer(lambda w, x: w * x, np.float32(2))] * 2
    options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.5), **options) as trainer:
        assert_close([(await trainer.step(BULK, None)).loss for _ in range(2)], [4, 1])
        return sum(rank.bytes_pulled for rank in await trainer.stats())


def remove(monkeypatch, name):
    """Have the lookup miss, without taking the name from JAX itself, which needs it."""
    monkeypatch.setitem(compat.PRIVATE, name, compat.PRIVATE[name] + "_is_gone")


@pytest.mark.parametrize("name", compat.PRIVATE)
async def test_training_needs_no_private_name(name, monkeypatch):
    compat._private(name, "this test")  # it is there to begin with
    remove(monkeypatch, name)
    assert await trains()
    if name == "backends started":  # only a warning depends on it
        assert not compat.has_started_backends()
        return
    feature, use = ("shards > 1", compat.listen_for_gloo_on)
    if name == "settings":
        feature, use = ("to another thread", compat.context_manager_of)
    if name == "poison":
        feature, use = ("recovering while a pull is pending", compat.fail_pending_pulls)
    with pytest.raises(RuntimeError, match=f"{feature} needs jax.*_is_gone, which {VERSION}"):
        use("127.0.0.1")


def test_no_other_module_names_a_private_part():
    sources = [path for path in (ROOT / "pipeactor").rglob("*.py") if path.name != "compat.py"]
    assert [path for path in sources if re.search(r"\bjax(lib)?\._", path.read_text())] == []


@pytest.mark.full
async def test_without_a_transfer_server_only_in_process_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.transfer", None)
    monkeypatch.setattr(bulk, "is_available", functools.cache(bulk.is_available.__wrapped__))
    assert await trains() == 0
    with pytest.raises(pa.PipelineError, match="need Linux"):
        await trains(launcher=pa.Local())
    program = "import sys; sys.modules['jax.experimental.transfer'] = None; from pipeactor import *"
    with python("-c", program) as process:
        assert await finished(process) == (0, "", "")


def make_classes():
    """One for each way to register a class. They are local, so they travel by value."""

    @tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Data:
        w: object
        label: str = dataclasses.field(default="static", metadata={"static": True})

    class Plain:
        def __init__(self, w, label="static"):
            self.w, self.label = w, label

    class Fields(Plain):
        pass

    @tree_util.register_pytree_node_class
    class Methods(Plain):
        def tree_flatten(self):
            return (self.w,), self.label

        @classmethod
        def tree_unflatten(cls, label, children):
            return cls(*children, label)

    class Functions(Plain):
        pass

    tree_util.register_dataclass(Fields, ["w"], ["label"])
    tree_util.register_pytree_node(
        Functions, lambda node: ((node.w,), node.label), lambda label, w: Functions(*w, label)
    )
    return Data, Fields, Methods, Functions


@pytest.mark.full
async def test_registered_classes_cross_a_cut_train_and_restore(tmp_path, monkeypatch):
    def scale(params, x):
        assert {each.label for each in [*params, *x]} == {"static"}
        return [type(each)(p.w * each.w) for p, each in zip(params, x, strict=True)]

    def loss(y, _):
        return sum(each.w.mean() for each in y)

    classes = make_classes()
    layers = [pa.Layer(scale, [cls(np.float32(2)) for cls in classes])] * 2
    x = [cls(np.ones(2, np.float32)) for cls in classes]
    async with pa.Trainer(layers, loss, optax.sgd(0.5, momentum=0.5), stages=2) as trainer:
        await trainer.step(x, None)
        await trainer.save(tmp_path)
        await trainer.step(x, None)
        await trainer.restore(tmp_path)
        assert [type(each) for each in (await trainer.params())[1]] == list(classes)
        assert_close(jax.tree.leaves(await trainer(x)), [np.ones(2)] * 4)

        # A JAX whose registry shows nothing: only classes with free functions cannot travel.
        monkeypatch.setattr(gc, "get_referents", lambda *_: [])
        *others, functions = make_classes()
        x = [cls(np.ones(2, np.float32)) for cls in (*others, others[0])]
        assert [type(each) for each in await trainer(x)] == [*others, others[0]]
        with pytest.raises(pa.StageError, match=f"pytree class Functions.*{VERSION}"):
            await trainer([functions(np.ones(2, np.float32))] * 4)
