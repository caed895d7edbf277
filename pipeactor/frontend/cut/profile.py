"""The profile of a traced `Model` and its loss, in the parts between the places to cut it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import signature, trees
from pipeactor.core.sharding import spec_of
from pipeactor.core.trees import Flat
from pipeactor.frontend import weight_sizes
from pipeactor.frontend.cut.candidates import Candidates
from pipeactor.frontend.cut.flow import DataRule
from pipeactor.frontend.cut.split_trace import SplitTrace
from pipeactor.frontend.objective import WHOLE_BATCH, Objective, guess_targets
from pipeactor.frontend.traced.tracing import Role
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.ir.builder import GraphBuilder
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import JIT
from pipeactor.ir.profile import GraphProfile, counts_microbatches
from pipeactor.ir.sharding import Sharded
from pipeactor.plan.profile import ModelProfile


def profile(
    candidates: Candidates,
    edges: Sequence[int],
    mesh: Mapping[str, int] | None,
    config: TrainConfig | None,
    targets: Any,
    remat: bool,
) -> ModelProfile:
    """`edges` are the positions at which its parts begin and end."""
    flow, program = candidates.flow, candidates.flow.program
    layouts = program.trace.model.layouts
    held = {v: s for v, s in program.sources.items() if s.role in (Role.PARAM, Role.CLOSED)}
    leaves = {value: layouts[role].leaves[part.leaf] for value, (role, part) in held.items()}
    with_loss = config and _with_loss(program, config.objective, targets)
    graph = with_loss or program.graph
    of_loss = graph.ops_for(graph.outputs[:1], program.graph.dependents(program.graph.inputs))
    own = set(map(id, program.graph.ops))
    of_loss = [op for op in of_loss if id(op) not in own]
    found = GraphProfile(
        graph,
        () if flow.data is DataRule.ALL else held,
        [value for value, leaf in leaves.items() if leaf.trainable and config],
        ops=[*flow.trunk, *of_loss],
        loss=graph.outputs[0] if with_loss else None,
        has_tail=bool(with_loss),
        sharded=Sharded(mesh or {}, {v: s for v, x in leaves.items() if (s := spec_of(x.spec))}),
        forced=remat,
    )
    runs = [flow.trunk[start:stop] for start, stop in itertools.pairwise(edges)]
    runs[-1] += of_loss
    parts = [
        found.of(run).with_tail(1)._replace(sent_bytes=candidates.sent[stop])
        if stop < edges[-1]
        else found.of(run)
        for run, stop in zip(runs, edges[1:], strict=True)
    ]
    # A mask depends on the key alone, so its draw is in no part.
    parts[0] = parts[0]._replace(counts_microbatches=counts_microbatches(graph.ops))
    part_of = np.searchsorted(edges[1:-1], np.arange(len(candidates.reads)), side="right").tolist()
    sizes = {
        role: weight_sizes.WeightSizes(layout, mesh, config if role is Role.PARAM else None)
        for role, layout in layouts.items()
    }
    weights = []
    for value, (role, part) in program.sources.items():
        readers = [part_of[i] for i in candidates.readers.get(value, [0])]
        if role is Role.STATE:
            weights.append(weight_sizes.of_state(graph.nbytes([value]), readers[0], bool(config)))
        elif value in held:
            weights.append(sizes[role].of(part, readers))
    return ModelProfile(tuple(parts), tuple(weights), train=bool(config), within_layers=True)


def _with_loss(program: SplitTrace, objective: Objective, targets: Any) -> Graph | None:
    """The graph, whose first output is then the loss. None if that cannot be traced here."""
    graph, result = program.graph, program.trace.result

    def loss(*arrays: Any) -> list[Any]:
        source = iter(arrays)
        y, labels = (trees.unflatten(each.fill(source)) for each in (result, layout))
        return [objective.trace(y, labels, WHOLE_BATCH)[0]]

    flat: Flat | None = trees.flatten(targets)
    try:
        if targets is None:
            flat = guess_targets(objective, result.fill(result.abstract()))
        if flat is None:
            return None
        layout = signature.split(flat)[0]
        jaxpr = jax.make_jaxpr(loss)(*(graph.avals[v] for v in program.results), *layout.shapes())
    except Exception:  # the stage will say what is wrong
        return None
    builder = GraphBuilder(JIT, mark_remats=True)
    builder.avals, builder.ops = [*graph.avals], [*graph.ops]
    builder.constants = dict(graph.constants)
    labels = builder.inputs_of(jaxpr)[len(program.results) :]
    outputs = builder.add_jaxpr(jaxpr, [*program.results, *labels])
    return builder.finish([*graph.inputs, *labels], [*outputs, *program.writes.values()])
