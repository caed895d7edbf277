"""Models that keep their rows apart stay pipelined, and a batch norm in training does not."""

import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from pipeactor.demo import model as demo
from tests.examples import tiny_llama
from tests.examples.conftest import examples_folder
from tests.examples.test_gpt2 import tiny
from tests.frontend.architectures import ARCHITECTURES

__all__ = ["examples_folder", "tiny"]  # fixtures

IDS = np.random.default_rng(0).integers(1, 10, (8, 6), np.int32)
MASK = np.arange(6) <= np.arange(8)[:, None]


def masked_mean(y, mask):
    """Of any output that has the rows first."""
    errors = jnp.square(y).reshape(len(mask), -1).mean(1, keepdims=True)
    return (errors * mask).sum() / mask.sum()


def explained(model, x=IDS, loss=masked_mean, targets=MASK, **options):
    return pa.explain(model, x, stages=1, loss=loss, example_targets=targets, **options)


def assert_one_pass(found):
    assert found.step == "one pass", found.reason


def assert_whole_batch_at(found, function, text):
    """The reason names the line of that function which has the text."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(i for i, line in enumerate(lines) if text in line)
    assert found.step == "whole batch"
    assert f'{inspect.getsourcefile(function)}", line {number},' in found.reason


@pytest.mark.parametrize("name", ["decoder", "scanned decoder", "encoder-decoder", "U-Net"])
def test_an_architecture_takes_one_pass_for_a_masked_mean(name):
    made = ARCHITECTURES[name]()
    assert_one_pass(explained(pa.Model(made.fn, made.params), made.batch(8, 6)[0]))


def test_experts_take_two_phases_only_for_their_balance_loss():
    made = ARCHITECTURES["mixture of experts"]()
    model = pa.Model(made.fn, made.params)
    assert_one_pass(explained(model, loss=lambda y, mask: masked_mean(y["logits"], mask)))
    assert explained(model, loss=made.loss, targets=IDS).step == "two phases"


def test_two_towers_take_two_phases():
    made = ARCHITECTURES["two towers"]()
    x, targets = made.batch(8, 6)
    assert explained(pa.Model(made.fn, made.params), x, made.loss, targets).step == "two phases"


def test_a_resnet_is_pipelined_unless_it_normalizes_the_whole_batch():
    made = ARCHITECTURES["ResNet"]()
    model, x = pa.Model(made.fn, made.params, state=made.state), made.batch(8, 6)[0]
    frozen = pa.Model(
        lambda params, x: made.fn(params, x, state=made.state, train=False)[0], made.params
    )
    assert_whole_batch_at(explained(model, x), made.fn, "y.mean(")
    assert_one_pass(explained(model, x, per_microbatch=True))
    assert_one_pass(explained(frozen, x))


def test_the_demo_takes_one_pass():
    assert_one_pass(explained(demo.make_layers()))


def test_the_llama_example_takes_one_pass(examples_folder, tmp_path):
    example = importlib.import_module("llama_training")
    folder = tiny_llama.write(tmp_path / "tiny", tiny_llama.random_weights())
    model = example.make_model(example.Checkpoint.find(str(folder)))
    assert_one_pass(explained(model, IDS, example.loss, {"tokens": IDS, "mask": MASK}))


def test_the_gpt2_examples_take_one_pass(examples_folder, tiny):
    example, lora = map(importlib.import_module, ["finetune_gpt2", "lora_model"])
    checkpoint = example.Checkpoint.find(str(tiny))
    for layers in example.training_layers(checkpoint), lora.lora_layers(checkpoint, 2):
        assert_one_pass(explained(layers, IDS, example.token_loss, np.where(MASK, IDS, -1)))


@pytest.mark.full
def test_the_encoder_example_takes_two_phases_only_for_its_contrastive_loss(examples_folder):
    zoo = pytest.importorskip("eqx_zoo")
    example = importlib.import_module("finetune_embeddings")
    config = zoo.EncoderConfig("BertModel", 10, 8, 1, 2, 16, 6, 2, 1e-5)
    encoder = zoo.Encoder(config, pooling="mean", normalize=True, key=jax.random.key(0))
    assert_one_pass(explained(pa.Model(lambda net, x: jax.vmap(net.embed)(x, x != 0), encoder)))
    batch = {"terms": IDS, "descriptions": IDS[::-1]}
    assert explained(pa.Model(example.loss_fn, encoder), batch, None, None).step == "two phases"


def test_equinox_attention_under_vmap_takes_one_pass():
    eqx = pytest.importorskip("equinox")

    def init(key):
        return eqx.nn.Embedding(11, 8, key=key), eqx.nn.MultiheadAttention(
            2, 8, dropout_p=0.1, key=key
        )

    def fn(net, ids, *, key):
        def row(ids, key):
            h = jax.vmap(net[0])(ids)
            return net[1](h, h, h, mask=jnp.tri(len(ids), dtype=bool), key=key)

        return jax.vmap(row)(ids, jax.random.split(key, len(ids)))

    assert_one_pass(explained(pa.Model(fn, init(jax.random.key(0)))))


@pytest.mark.parametrize("frozen", [False, True])
def test_an_nnx_batch_norm_mixes_unless_it_is_frozen(frozen):
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(11, 8, rngs=rngs), nnx.Linear(8, 11, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)
            self.norm = nnx.BatchNorm(8, use_running_average=frozen, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, ids):
            h = self.norm(self.attention(self.embed(ids)))
            return self.head(self.dropout(h))

    found = explained(pa.Model(Net(nnx.Rngs(0))))
    if frozen:
        assert_one_pass(found)
    else:
        assert_whole_batch_at(found, Net.__call__, "self.norm(")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_linen_batch_norm_in_a_scan_mixes_unless_it_is_frozen(frozen):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            normed = nn.BatchNorm(use_running_average=frozen)(h)
            return h + nn.Dense(8)(nn.gelu(nn.LayerNorm()(normed))), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed, axes = nn.Embed(11, 8), {"params": 0, "batch_stats": 0}
            blocks = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=3)
            return embed.attend(blocks()(embed(ids), None)[0])

    def fn(params, ids, *, state):
        return Net().apply({"params": params, **state}, ids, mutable=["batch_stats"])

    shapes = jax.eval_shape(Net().init, jax.random.key(0), IDS)
    state = jax.tree.map(lambda each: np.ones(each.shape, each.dtype), shapes)
    found = explained(pa.Model(fn, state.pop("params"), state=state))
    if frozen:
        assert_one_pass(found)
    else:
        assert_whole_batch_at(found, inspect.unwrap(Block.__call__), "nn.BatchNorm(")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.full
def test_a_keras_batch_norm_mixes_unless_it_is_frozen(frozen, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    net = keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            keras.layers.Embedding(11, 8),
            keras.layers.BatchNormalization(trainable=not frozen),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(11),
        ]
    )

    def fn(params, ids, *, state, train):
        return net.stateless_call(params, state, ids, training=train)

    params = [variable.value for variable in net.trainable_variables]
    state = [variable.value for variable in net.non_trainable_variables]
    found = explained(pa.Model(fn, params, state=state))
    if frozen:
        assert_one_pass(found)
    else:
        assert_whole_batch_at(found, fn, "stateless_call")
