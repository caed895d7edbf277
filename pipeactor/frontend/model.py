"""`Model`, a whole model as one function."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from pipeactor.core.layer import ModelLayer
from pipeactor.frontend import nnx


class Model:
    """A whole model `fn(params, x) -> y`, which pipeactor cuts into stages by itself.

    >>> model = Model(lambda params, ids: gpt2.apply(params, ids), params)
    >>> async with Pipeline(model, stages=4, example=ids) as pipe:
    ...     logits = await pipe(ids)

    It computes what `[Layer(fn, params, ...)]` computes on one stage, and its arguments mean what
    those of `Layer` mean. `Model(module)` and `Model(fn, module)` take a Flax NNX module, whose
    values and modes are read when a `Pipeline` or a `Trainer` is made.

    Args:
        fn: It also receives `key` and `train` if it declares them as keyword-only.
        params: The parameters, any pytree.
        init: `init(key) -> params`. Each stage runs only what makes its own leaves.
        state: A pytree, or a function that makes one. The model is then called as
            `fn(params, x, state=state) -> (y, new_state)`.
        trainable: A bool, a prefix tree of bools over `params`, or a function giving one.
        remat: Recompute every block in the backward pass, even on a stage that has room.
        specs: A prefix tree of `PartitionSpec` over `params` on the axes of a stage's mesh, or a
            function giving one. By default, arrays that are sharded keep their specs.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any = None,
        *,
        init: Callable[[Any], Any] | None = None,
        state: Any = None,
        trainable: Any = True,
        remat: bool = False,
        specs: Any = None,
    ) -> None:
        if init is not None and params is not None:
            raise ValueError("give a model either params or init, not both")
        self._arguments = fn, params, init, state, trainable, remat, specs
        self._read(warn=True)

    def snapshot(self) -> Model:
        """This model, with the values and modes that its NNX module has now, if it has one."""
        if self.adapted is None or self.layer.init is not None:
            return self
        model = copy.copy(self)
        model._read(warn=False)
        return model

    def _read(self, *, warn: bool) -> None:
        fn, params, init, state, trainable, remat, specs = self._arguments
        self.adapted = adapted = nnx.adapt(fn, params, init, state, trainable, warn=warn)
        if adapted is not None:
            fn, params, init = adapted.fn, adapted.params, adapted.init
            state, trainable = adapted.state, adapted.trainable
        self.layer = ModelLayer(
            fn, params, init=init, state=state, trainable=trainable, remat=remat, specs=specs
        )
        """The whole model as one layer."""

    def __repr__(self) -> str:
        return f"Model({getattr(self.layer.fn, '__name__', type(self.layer.fn).__name__)})"
