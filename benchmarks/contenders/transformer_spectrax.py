"""The transformer's step on SpectraX. The tied table lives with the first chunk."""

from typing import Any

import jax
from spectrax.runtime import sxstage_iter

from benchmarks import jax_transformer as model
from benchmarks.measure import Result, Settings, main
from benchmarks.spectrax_pipeline import train
from benchmarks.workloads import chunk_blocks, token_batch


def loss(chunks: list[dict[str, Any]], ids: jax.Array, targets: jax.Array) -> jax.Array:
    first, last = chunks[0], chunks[-1]
    h = model.embed(first, ids)
    for chunk in chunks[:-1]:
        h = sxstage_iter(model.blocks(chunk["blocks"], h))
    logits = model.head(last | {"table": first["table"]}, model.blocks(last["blocks"], h))
    return model.cross_entropy(logits, targets)


def run(settings: Settings) -> Result:
    params = model.initial_params(settings)
    chunks = [{"blocks": [params["blocks"][i] for i in each]} for each in chunk_blocks(settings)]
    chunks[0] |= {"table": params["table"], "positions": params["positions"]}
    chunks[-1] |= {"norm": params["norm"]}
    return train(settings, loss, chunks, model.OPTIMIZER.init, model.update, token_batch(settings))


if __name__ == "__main__":
    main(run)
