"""Fine-tune GPT-2 on a few sentences, with its embedding tied between the first and last stage.

    python examples/finetune_gpt2.py --steps 10

The sentences differ in length, so the loss is the mean over the tokens that are not padding.
"""

import argparse
import asyncio

import jax
import numpy as np
import optax
from gpt2_model import DEFAULT_MODEL, Checkpoint, training_layers

import pipeactor as pa

SENTENCES = [
    "A pipeline cuts a model into stages.",
    "Each stage is a process that holds a few layers and nothing else.",
    "A batch moves through the stages in small pieces.",
    "Activations flow forward, and gradients flow back.",
    "A stage that waits is a bubble.",
    "A good schedule keeps the bubbles small and the memory low.",
    "A step changes every stage or none.",
    "The result is what one process would have computed.",
]
PADDING = -1


def make_batch(rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and as targets the token after each."""
    padded = np.full((len(rows), max(map(len, rows))), PADDING, np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded[:, :-1].clip(min=0), padded[:, 1:]


def token_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(min=0))
    return losses.mean(where=targets != PADDING)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    # One optimizer for the whole model: the norm that it clips is taken over all stages.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    try:
        model = Checkpoint.find(args.model)
        tokenizer = model.tokenizer
        trainer = pa.Trainer(
            training_layers(model), token_loss, optimizer, stages=args.stages, microbatches=4
        )
    except ValueError as error:
        parser.error(str(error))
    tokens, targets = make_batch([tokenizer.encode(sentence).ids for sentence in SENTENCES])

    async with trainer:
        for _ in range(args.steps):
            result = await trainer.step(tokens, targets)
            print(
                f"step {result.step}: loss {result.loss:.4f}, gradient norm {result.grad_norm:.4f}"
            )
        print(f"final loss {await trainer.evaluate(tokens, targets):.4f}")


if __name__ == "__main__":
    asyncio.run(main())
