"""The chunks of a cut model, pickled as for their stages and called one after another."""

import jax
import jax.numpy as jnp
import numpy as np

import pipeactor as pa
from pipeactor.core import pickling
from pipeactor.core.layer import declares
from pipeactor.frontend.cut_model import CutModel
from pipeactor.frontend.traced_model import TracedModel
from pipeactor.plan.profile import Device
from pipeactor.plan.search import choose
from pipeactor.plan.strategy import PlanRequest

_QUICK = {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": "fusion"}


def cut_model(model, example, stages, train=False, or_fewer=False, per_stage=1, **options):
    """As the planner cuts it for stages with room, leaving out the loss."""
    traced = TracedModel(model, example, train=train, **options)
    chunks = traced.stages(stages, per_stage, or_fewer) * per_stage
    parts = traced.parts(chunks)
    profile = traced.profile(parts, None, None)
    strategy = choose(profile, [Device()] * chunks, PlanRequest(schedule="1f1b"))
    return CutModel(traced, parts, strategy.counts)


class Composed:
    """`composed(params, x)` takes the user's own tree, so that `jax.grad` applies to it."""

    def __init__(self, model, example, stages, train=True, pickle=True, **options):
        self.prepared = cut_model(model, example, stages, train=train, **options)
        self.cut = self.prepared.cut
        self.chunks = self.prepared.layers
        if pickle:
            graphs = self.prepared.graphs
            self.chunks, theirs = pickling.loads(pickling.dumps((self.chunks, graphs)))
            theirs.ask_caller = graphs.server.answer
        self.states = [c.state() if callable(c.state) else c.state for c in self.chunks]
        self.sent = {}

    def __call__(self, params, x, train=True, key=None):
        """With state, it gives the chunks' new states too."""
        leaves, edges, states = jax.tree.leaves(params), self.cut.edges, []
        self.sent = {(-1, chunk): tree for chunk, tree in self.prepared.route(x, train).items()}
        for index, chunk in enumerate(self.chunks):
            own = [part.of(leaves[part.leaf]) for part in self.cut.params.parts[index]]
            own += (chunk.params or [])[len(own) :]
            received = tuple(self.sent[edge] for edge in edges if edge[1] == index)
            options = {k: v for k, v in [("key", key), ("train", train)] if declares(chunk, k)}
            if chunk.state is not None:
                options["state"] = self.states[index]
            y = chunk.fn(own, received if len(received) > 1 else received[0], **options)
            if chunk.state is not None:
                y, state = y
                states.append(state)
            outgoing = [edge for edge in edges if edge[0] == index]
            self.sent.update(zip(outgoing, y if len(outgoing) > 1 else [y], strict=False))
        return (y, states) if states else y

    def whole_state(self, states):
        return self.cut.state.join([state["arrays"] for state in states])

    def shapes_sent(self):
        """Between the chunks, in the last call."""
        return {
            edge: [array.shape for array in jax.tree.leaves(tree) if not isinstance(array, str)]
            for edge, tree in self.sent.items()
            if edge[0] >= 0
        }

    def tied(self):
        layout = self.cut.params
        parts = {part for held in layout.parts for part in held}
        return sorted({layout.leaves[p.leaf].path for p in parts if len(layout.holders(p)) > 1})


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(a) == np.shape(b), path
        scale = max(1.0, float(np.abs(b).max(initial=0)))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=str(path))


def probe(y):
    """A scalar that depends on every float of `y`, and on its place."""
    floats = [a for a in jax.tree.leaves(y) if jnp.issubdtype(jnp.result_type(a), jnp.floating)]
    return sum(jnp.sum(jnp.ravel(a) * np.cos(np.arange(jnp.size(a)))) for a in floats)


def run(fn, *args):
    """Unoptimized, since these programs take far longer to compile than to run."""
    lowered = jax.jit(fn).lower(*args)
    return lowered.compile(_QUICK)(*args)


def assert_same(composed, fn, params, x):
    """The output and the gradient."""

    def value(fn, params):
        y = fn(params, x)
        return probe(y), y

    gradient = jax.grad(value, 1, has_aux=True)
    assert_close(*run(lambda params: [gradient(f, params) for f in (composed, fn)], params))


def check(fn, params, x, stages, **options):
    composed = Composed(pa.Model(fn, params, **options), x, stages)
    assert_same(composed, fn, params, x)
    return composed
