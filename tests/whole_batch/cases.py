"""Losses that a mean of the microbatches' losses gets wrong. Each is `fn(params, batch)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS, WIDTH = 16, 6
ONE_PASS, TWO_PHASES, WHOLE = "one pass", "two phases", "whole batch"

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.normal(size=shape).astype(np.float32)


PARAMS = {name: normal(WIDTH, WIDTH) / 2 for name in ("a", "b", "c", "router")}
PARAMS |= {"stack": normal(3, WIDTH, WIDTH) / 2, "scale": np.float32(1.3), "gain": normal(WIDTH)}
X, Y = normal(ROWS, WIDTH), normal(ROWS, WIDTH)
TOKENS = normal(ROWS, 5, WIDTH)
LABELS = _random.integers(0, WIDTH, (ROWS, 5))
MASK = (np.arange(5) < _random.integers(1, 6, ROWS)[:, None]).astype(np.float32)
TEXT = {"x": TOKENS, "y": LABELS, "mask": MASK}
PAIRS = {"x": X, "y": Y}
CASES = {}


def case(how, batch):
    def note(fn):
        CASES[fn.__name__] = fn, batch, how
        return fn

    return note


def net(p, x, between=lambda h: h):
    return jnp.tanh(between(jnp.tanh(x @ p["a"])) @ p["b"]) @ p["c"]


def nll(p, b):
    return optax.softmax_cross_entropy_with_integer_labels(net(p, b["x"]), jnp.maximum(b["y"], 0))


def errors(p, b, between=lambda h: h):
    return ((net(p, b["x"], between) - b["y"]) ** 2).sum(-1)


@case(ONE_PASS, TEXT)
def masked_mean(p, b):
    return (nll(p, b) * b["mask"]).sum() / b["mask"].sum()


@case(ONE_PASS, TEXT | {"weights": np.abs(normal(WIDTH))})
def class_weights(p, b):
    return jnp.average(nll(p, b), weights=jnp.asarray(b["weights"])[b["y"]])


@case(ONE_PASS, {"x": TOKENS, "y": np.where(np.arange(ROWS)[:, None] < 13, LABELS, -1)})
def rows_of_padding(p, b):
    return nll(p, b).mean(where=b["y"] >= 0)


@case(ONE_PASS, PAIRS | {"box": np.arange(ROWS) % 5 == 0})
def rare_boxes(p, b):
    return (errors(p, b) * b["box"]).sum() / jnp.maximum(b["box"].sum(), 1)


@case(ONE_PASS, TEXT)
def total(p, b):
    return nll(p, b).sum()


@case(ONE_PASS, TEXT | {"tokens": 70})
def total_by_a_given_count(p, b):
    return nll(p, b).sum() / b["tokens"]


@case(ONE_PASS, PAIRS)
def penalty(p, b):
    return errors(p, b).sum() / 16 + 0.1 * sum((w**2).sum() for w in jax.tree.leaves(p))


@case(ONE_PASS, TEXT)
def labels_picked_by_arange(p, b):
    logs = jax.nn.log_softmax(net(p, b["x"])).reshape(-1, WIDTH)
    return -logs[jnp.arange(len(logs)), b["y"].ravel()].mean()


@case(TWO_PHASES, PAIRS)
def root_mean_square(p, b):
    return jnp.sqrt(((net(p, b["x"]) - b["y"]) ** 2).mean())


@case(TWO_PHASES, PAIRS)
def contrastive(p, b):
    logits = net(p, b["x"]) @ net(p, b["y"]).T * p["scale"]
    return -jnp.diagonal(jax.nn.log_softmax(logits)).mean()


@case(TWO_PHASES, {"x": X[:8], "y": Y[:8]})
def contrastive_on_8_rows(p, b):
    return contrastive(p, b)


@case(TWO_PHASES, {"x": normal(32, WIDTH)})
def preference_pairs(p, b):
    return -jax.nn.log_sigmoid(jnp.subtract(*jnp.split(net(p, b["x"]).sum(-1), 2))).mean()


@case(ONE_PASS, PAIRS)
def pairs_joined_by_the_model(p, b):
    return preference_pairs(p, {"x": jnp.concatenate([b["x"], b["y"]])})


@case(ONE_PASS, PAIRS | {"reward": normal(ROWS)})
def whitened_rewards(p, b):
    return (errors(p, b) * (b["reward"] - b["reward"].mean()) / b["reward"].std()).mean()


@case(ONE_PASS, PAIRS | {"reward": normal(ROWS)})
def rewards_in_groups(p, b):
    groups = b["reward"].reshape(-1, 4)
    return (errors(p, b) * (groups - groups.mean(1, keepdims=True)).ravel()).mean()


@case(ONE_PASS, {"x": X.reshape(ROWS, 2, 3), "y": Y})
def batch_size_written_in(p, b):
    return errors(p, {"x": b["x"].reshape(16, -1), "y": b["y"]}).mean()


@case(ONE_PASS, PAIRS | {"key": jax.random.key(3)})
def noise_from_a_key(p, b):
    return errors(p, b, lambda h: h + jax.random.normal(b["key"], h.shape)).mean()


@case(ONE_PASS, PAIRS | {"key": np.asarray(jax.random.PRNGKey(3))})
def noise_from_an_old_key(p, b):
    return noise_from_a_key(p, b)


@case(ONE_PASS, PAIRS | {"key": jax.random.key(3, impl="rbg")})
def noise_from_another_generator(p, b):
    return noise_from_a_key(p, b)


@case(ONE_PASS, PAIRS | {"step": 7})
def stochastic_depth(p, b):
    def block(h, each):
        w, number = each
        key = jax.random.fold_in(jax.random.key(b["step"]), number)
        return h + jax.random.bernoulli(key, 0.5, (len(h), 1)) * jnp.tanh(h @ w), None

    return errors(p, b, lambda h: jax.lax.scan(block, h, (p["stack"], jnp.arange(3)))[0]).mean()


def experts(h, router, w):
    prob = jax.nn.softmax(h @ router)
    pick = jax.nn.one_hot(prob.argmax(-1), WIDTH)
    return jnp.tanh(h @ w) * (prob * pick).sum(-1, keepdims=True), (
        pick.mean(0) * prob.mean(0)
    ).sum()


@case(TWO_PHASES, PAIRS)
def balance_loss(p, b):
    h, first = experts(b["x"], p["router"], p["a"])
    h, second = jax.checkpoint(experts)(h, p["b"], p["c"])
    return ((h @ p["stack"][0] - b["y"]) ** 2).mean() + first + second


@case(TWO_PHASES, PAIRS)
def balance_loss_in_a_scan(p, b):
    def block(carry, w):
        h, term = experts(carry[0], p["router"], w)
        return (h, carry[1] + term), None

    (h, terms), _ = jax.lax.scan(block, (b["x"] @ p["a"], 0.0), p["stack"])
    return ((h @ p["c"] - b["y"]) ** 2).mean() + terms


@jax.custom_vjp
def attach(h, term):
    return h


attach.defvjp(lambda h, term: (h, term), lambda term, g: (g, 0.5 * jnp.ones_like(term)))


@case(TWO_PHASES, PAIRS)
def attached_balance_loss(p, b):
    return errors(p, b, lambda h: attach(*experts(h, p["router"], p["stack"][0]))).mean()


@jax.custom_vjp
def sparse(h):
    return h


sparse.defvjp(lambda h: (h, h), lambda h, g: (g + 0.05 * jnp.sign(h) / len(h),))


@case(ONE_PASS, PAIRS)
def rule_that_counts_the_rows(p, b):
    return errors(p, b, sparse).mean()


@jax.custom_vjp
def clipped(h):
    return h


clipped.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


@case(ONE_PASS, PAIRS | {"mask": MASK[:, 2]})
def total_and_weight_with_clipping(p, b):
    return (errors(p, b, clipped) * b["mask"]).sum(), b["mask"].sum()


@case(WHOLE, PAIRS)
def clipped_gradient_of_a_weight(p, b):
    return errors(p | {"b": clipped(p["b"])}, b).mean()


@jax.custom_vjp
def rounded(w):
    return jnp.round(4 * w) / 4


rounded.defvjp(lambda w: (rounded(w), None), lambda _, g: (g,))


@case(ONE_PASS, PAIRS)
def straight_through_weights(p, b):
    return errors(p | {"b": rounded(p["b"])}, b, jax.nn.relu).mean()


def with_photos(p, b):
    return errors(p, b, lambda h: h + jnp.tanh(b["photos"] @ p["router"])[b["of"]]).mean()


TEXTS = {"x": X[:8], "y": Y[:8], "of": np.array([0, 0, 0, 5, 7, 7, 2, 1])}
CASES["8 photos"] = with_photos, TEXTS | {"photos": normal(8, WIDTH)}, ONE_PASS
CASES["10 photos"] = with_photos, TEXTS | {"photos": normal(10, WIDTH)}, ONE_PASS
LONG = normal(ROWS, ROWS, WIDTH)


@case(ONE_PASS, {"x": LONG, "y": LONG[::-1], "mask": np.tril(np.ones((ROWS, ROWS), np.float32))})
def shared_mask(p, b):
    return errors(p, b, lambda h: jnp.einsum("st,btd->bsd", b["mask"], h) / 4).mean()


@case(ONE_PASS, {"x": LONG, "y": LONG[::-1], "at": np.arange(ROWS) % WIDTH})
def shared_positions(p, b):
    return errors(p, b, lambda h: h + jnp.asarray(p["router"])[b["at"]]).mean()


@case(ONE_PASS, PAIRS | {"y": np.arange(ROWS) % WIDTH, "weights": np.abs(normal(ROWS))})
def as_many_class_weights_as_rows(p, b):
    return jnp.average(nll(p, b), weights=jnp.asarray(b["weights"])[b["y"]])


@case(ONE_PASS, PAIRS)
def layer_norm_and_vmap(p, b):
    def row(h):
        return jax.lax.cond(h[0] > 0, jnp.sin, jnp.cos, (h - h.mean()) / h.std() * p["gain"])

    return errors(p, b, jax.vmap(row)).mean()


@case(ONE_PASS, {"x": TOKENS, "y": TOKENS[:, ::-1]})
def recurrent_and_time_major(p, b):
    def recur(h):
        def cell(state, x):
            return (new := jnp.tanh(state @ p["router"] + x)), new

        _, ys = jax.lax.scan(cell, jnp.zeros((len(h), WIDTH)), h.swapaxes(0, 1))
        return (ys.reshape(-1, WIDTH) * p["gain"]).reshape(ys.shape).swapaxes(0, 1)

    return errors(p, b, recur).mean()


@case(ONE_PASS, PAIRS | {"deep": np.bool_(True)[None].reshape(())})
def branches_and_loops(p, b):
    def detour(h):
        h = jax.lax.cond(b["deep"], lambda: h @ p["router"] / len(h), lambda: jnp.zeros_like(h))
        halve = jax.vmap(lambda a: jax.lax.while_loop(lambda a: a > 0.01, lambda a: a / 2, a))
        return jax.lax.map(jnp.sin, h) + halve(jax.lax.stop_gradient(h[:, 0]))[:, None]

    return errors(p, b, detour).mean()


OTHERS, BY_CLASS = 1 - np.eye(ROWS, dtype=np.float32), jnp.arange(1.0, 1 + WIDTH)


@case(TWO_PHASES, PAIRS)
def closed_over_mask_in_the_tail(p, b):
    return jax.nn.logsumexp(net(p, b["x"]) @ net(p, b["y"]).T * OTHERS)


@case(ONE_PASS, TEXT)
def closed_over_class_weights(p, b):
    return jnp.average(nll(p, b), weights=BY_CLASS[b["y"]])


def batch_norm(h):
    return (h - h.mean(0)) / (h.std(0) + 0.1)  # the line that mixes


@case(WHOLE, PAIRS)
def normalized(p, b):
    return errors(p, b, batch_norm).mean()


@case(WHOLE, PAIRS)
def expert_capacity(p, b):
    def drop(h):
        pick = jax.nn.one_hot((h @ p["router"]).argmax(-1), WIDTH)
        return h * (pick * (pick.cumsum(0) <= len(h) // 4)).sum(-1, keepdims=True)

    return errors(p, b, drop).mean()


def oracle(fn, params, batch):
    """The loss and the gradient of one process."""

    def loss(params):
        result = fn(params, batch)
        is_pair = isinstance(result, tuple)
        return result[0] / jax.lax.stop_gradient(result[1]) if is_pair else result

    return jax.jit(jax.value_and_grad(loss))(params)
