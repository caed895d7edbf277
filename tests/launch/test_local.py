import os
import stat

from pipeactor.launch.folder import PrivateFolder
from tests.support import finished, python, script


async def test_a_script_needs_no_guard_and_may_use_its_own_classes_and_modules(tmp_path):
    script(tmp_path, "def double(p, x): return 2 * x\nclass Foreign: pass", "beside.py")
    program = script(
        tmp_path,
        """
        import asyncio, dataclasses
        import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax
        import beside, pipeactor as pa

        class Base(eqx.Module):
            weight: jax.Array
            power: int = eqx.field(static=True)

            def __init__(self, weight):
                self.weight, self.power = jnp.asarray(weight), 2

        class Scale(Base):
            def __call__(self, x):
                return x * self.weight**self.power

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Shift:
            bias: jax.Array

            def describe(self):
                return UNIT

        def make(bias):
            made = beside.Foreign()
            made.bias = bias
            return made

        jax.tree_util.register_pytree_node(
            beside.Foreign, lambda f: ([f.bias], None), lambda _, leaves: make(*leaves)
        )
        UNIT, offset = "before", 1.0
        layers = [
            pa.Layer(beside.double),
            pa.Layer(lambda module, x: module(x), Scale(3.0)),
            pa.Layer(lambda p, x: Shift(x + p.bias + offset), Shift(np.float32(4))),
            pa.Layer(lambda p, x: Shift(x.bias + p.bias), make(np.float32(5))),
        ]

        def only_biases(params):
            named = lambda path, _: jax.tree_util.keystr(path).endswith(".bias")
            return jax.tree.map_with_path(named, params)

        async def main():
            global UNIT
            optimizer = optax.chain(optax.sgd(1.0), optax.masked(optax.scale(0.0), only_biases))
            async with pa.Trainer(layers, lambda y, t: y.bias.mean(), optimizer, stages=2) as pipe:
                y = await pipe(1.0)
                await pipe.step(np.ones(1), None)
                _, scale, shift, foreign = await pipe.params()
            UNIT = "after"
            print(type(y) is Shift, y.bias, y.describe(), scale.weight, shift.bias, foreign.bias)

        print("once")
        asyncio.run(main())
        """,
    )
    with python(program, cwd="/") as process:
        assert await finished(process) == (0, "once\nTrue 28.0 after -9.0 4.0 4.0\n", "")


async def test_the_socket_folder_is_private_and_one_left_by_a_killed_program_is_swept():
    program = "from pipeactor.launch.folder import *; f = PrivateFolder(); print(f.path); input()"
    with python("-u", "-c", program, stdin=-1) as process:
        theirs = process.stdout.readline().strip()
        PrivateFolder().remove()
        assert stat.S_IMODE(os.stat(theirs).st_mode) == 0o700
    PrivateFolder().remove()
    assert not os.path.exists(theirs)
