"""Fine-tune a pretrained sentence encoder, whose class comes unedited from the package eqx-zoo.

    python examples/finetune_embeddings.py --output my-encoder

The encoder learns to tell the term that a description describes from all others in the batch. The
script's own loss function is the model, and pipeactor finds the cuts inside the package's code.
"""

import argparse
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from eqx_zoo import Encoder
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pipeactor as pa

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
PADDING, LENGTH = 0, 16
GLOSSARY = {
    "bubble": "Time in which a process waits for work.",
    "stage": "A process that holds a few layers.",
    "microbatch": "A few rows of the data.",
    "chunk": "A run of consecutive layers.",
    "replica": "A copy of the whole pipeline.",
    "shard": "A process that holds a part of each weight.",
    "schedule": "The order of the forward and backward passes.",
    "caller": "The program that drives the pipeline.",
}


def make_batch() -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(PRETRAINED, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on, only a compiled one encodes
        tokenizer = tokenizer.compile()

    def tokens(texts: Iterable[str]) -> np.ndarray:
        rows = [[*tokenizer.encode(text).ids, *[PADDING] * LENGTH] for text in texts]
        return np.array([row[:LENGTH] for row in rows])

    return {"terms": tokens(GLOSSARY), "descriptions": tokens(GLOSSARY.values())}


def loss_fn(encoder: Encoder, batch: dict[str, jax.Array]) -> jax.Array:
    ids = jnp.concatenate([batch["terms"], batch["descriptions"]])
    embeddings = jax.vmap(encoder.embed)(ids, ids != PADDING)
    terms, descriptions = jnp.split(embeddings, 2)
    logits = 20 * descriptions @ terms.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", help="a folder for the result, in Hugging Face's format")
    args = parser.parse_args()

    batch = make_batch()
    with pa.blocking.Trainer(
        pa.Model(loss_fn, Encoder.from_pretrained(PRETRAINED)),
        None,
        optax.adamw(2e-5),
        stages=args.stages,
        microbatches=2,
        example=batch,
    ) as trainer:
        for result in trainer.steps([(batch,)] * args.steps):
            print(f"step {result.step}: loss {result.loss:.4f}")
        print(f"final loss {trainer.evaluate(batch):.4f}")
        if args.output:
            trainer.params().save_pretrained(args.output)


if __name__ == "__main__":
    main()
