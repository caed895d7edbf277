"""Runs a split optimizer with one thread for each stage, and plain Optax beside it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pipeactor.compute.placement import Placement
from pipeactor.optim import SplitOptimizer

DIVISOR = 3.0


def random_like(tree, seed, dtype=None):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        values = rng.normal(size=leaf.shape)
        if jnp.iscomplexobj(leaf):
            values = values + 1j * rng.normal(size=leaf.shape)
        return np.asarray(values, dtype(leaf) if dtype else leaf.dtype)

    return jax.tree.map(draw, tree)


def small_model(dtype=np.float32):
    """Four leaves, one of them 0-d, with a frozen place and a frozen layer."""
    shapes = [{"b": (4,), "w": (6, 4)}, None, {"frozen": None, "gain": ()}, (4, 8)]
    zeros = jax.tree.map(lambda s: np.zeros(s, dtype), shapes, is_leaf=lambda s: type(s) is tuple)
    return random_like(zeros, 0)


def random_accumulators(model, steps):
    def wide(leaf):
        return jnp.promote_types(leaf.dtype, np.float32)

    return [random_like(model, 1 + step, wide) for step in range(steps)]


def one_process(optimizer, model, all_accumulators):
    """The final parameter leaves, and the final state leaves by name."""

    @jax.jit
    def step(params, state, accumulators):
        grads = jax.tree.map(lambda s, p: (s / DIVISOR).astype(p.dtype), accumulators, params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = model, jax.jit(optimizer.init)(model)
    for accumulators in all_accumulators:
        params, state = step(params, state, accumulators)
    named = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    return jax.tree.leaves(params), named


class Stages:
    """All stages of one cut. `owners` and `specs` have an entry for each leaf, or slice of one."""

    def __init__(
        self, optimizer, model, owners, *, count=None, devices=1, specs=None, slicings=None
    ):
        self.owners, self.slicings = list(owners), slicings or {}
        self._leaves = len(jax.tree.leaves(model))
        self.count = count or max(owners, default=0) + 1
        self.exchanges = []
        self._barrier = threading.Barrier(self.count, timeout=60)
        self._posted = [None] * self.count
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
        self.optimizers, self.shardings = [], []
        for stage in range(self.count):
            ring = jax.devices() * self.count
            placement = Placement(ring[stage * devices : (stage + 1) * devices])
            mine = self.share(specs or [None] * len(owners), stage)
            self.shardings.append([placement.sharding(spec) for spec in mine])
            own = optimizer[stage] if type(optimizer) is list else optimizer
            self.optimizers.append(
                SplitOptimizer(
                    own, shapes, owners, stage, placement, self.shardings[stage], slicings
                )
            )
        self.params = self.place(model)
        self.each(lambda stage, opt, exchange: opt.init(self.params[stage], exchange))
        for opt in self.optimizers:
            opt.compile()

    def share(self, leaves, stage):
        return [leaf for leaf, owner in zip(leaves, self.owners, strict=True) if owner == stage]

    def place(self, tree):
        leaves = []
        for index, leaf in enumerate(jax.tree.leaves(tree)):
            axis, bounds = self.slicings.get(index, (None, None))
            leaves += map(np.array, np.split(leaf, bounds[1:-1], axis) if bounds else [leaf])
        return [jax.device_put(self.share(leaves, s), self.shardings[s]) for s in range(self.count)]

    def each(self, fn):
        """`fn(stage, optimizer, exchange)` on all stages at once."""
        self.exchanges.clear()
        x64 = jax.config.jax_enable_x64

        def run(stage):
            def exchange(values):
                self._posted[stage] = values
                self._barrier.wait()
                gathered = list(self._posted)
                if self._barrier.wait() == 0:
                    self.exchanges.append(gathered)
                return gathered

            try:
                with jax.enable_x64(x64):
                    return fn(stage, self.optimizers[stage], exchange)
            except threading.BrokenBarrierError:
                raise
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(self.count) as pool:
            futures = [pool.submit(run, stage) for stage in range(self.count)]
        futures.sort(key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError))
        return [future.result() for future in futures]

    def prepare(self, accumulators, divisor=DIVISOR):
        self.accumulators = self.place(accumulators)
        return self.each(
            lambda s, opt, exchange: opt.prepare(
                self.params[s], self.accumulators[s], divisor, exchange
            )
        )

    def step(self, accumulators):
        for stage, pending in enumerate(self.prepare(accumulators)):
            self.params[stage], self.accumulators[stage] = self.optimizers[stage].apply(pending)

    def leaves(self):
        rest = [iter(params) for params in self.params]
        parts = (next(rest[owner]) for owner in self.owners)
        return [
            np.concatenate([next(parts) for _ in cut.spans], cut.axis) if cut else next(parts)
            for cut in map(self.slicings.get, range(self._leaves))
        ]

    def state(self):
        """The whole state. Checks that each stage holds just its share, and that copies agree."""
        whole = {}
        for stage, opt in enumerate(self.optimizers):
            assert opt.state.keys() == opt.state_owners.keys()
            for name, array in opt.state.items():
                owner = opt.state_owners[name]
                if owner is None:
                    copies = {np.asarray(o.state[name]).tobytes() for o in self.optimizers}
                    assert len(copies) == 1, name
                else:
                    assert self.owners[owner] == stage, name
                path, _, span = opt.state_slices[name]
                whole.setdefault(path, {})[span] = array
        return {
            path: parts[None]
            if None in parts
            else np.concatenate([parts[span] for span in sorted(parts)], min(parts).axis)
            for path, parts in whole.items()
        }


def assert_close(actual, expected, tolerance, name=""):
    if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        expected = jax.random.key_data(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    actual, expected = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    # An entry near zero may be the difference of larger terms, and carry their rounding.
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * size, err_msg=name)


def assert_equals_one_process(
    optimizer, model, cuts, *, accumulators=None, tolerance=1e-5, **options
):
    """Returns the stages of the last cut."""
    accumulators = accumulators or random_accumulators(model, 4)
    params, state = one_process(optimizer, model, accumulators)
    for owners in cuts:
        stages = Stages(optimizer, model, owners, **options)
        for step_accumulators in accumulators:
            stages.step(step_accumulators)
        for actual, expected in zip(stages.leaves(), params, strict=True):
            assert_close(actual, expected, tolerance)
        whole = stages.state()
        assert whole.keys() == state.keys()
        for name, expected in state.items():
            assert_close(whole[name], expected, tolerance, name)
    return stages
