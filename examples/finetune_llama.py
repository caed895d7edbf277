"""Fine-tune all weights of SmolLM2-135M, or of another Llama, on a text file.

    python examples/finetune_llama.py book.txt my-run

On Ctrl-C or SIGTERM it finishes its step, saves and exits. The same command goes on from there,
or from the last periodic save if the run was killed.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from typing import Any

import llama_training
import numpy as np
import optax
import resumable
import text_data
from llama_checkpoint import Checkpoint
from tqdm import tqdm

import pipeactor as pa

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
WARMUP_STEPS = 5
SETTINGS = ["length", "batch_size", "learning_rate", "seed"]
"""What has to stay the same when a run is resumed, as do the model and the text."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, resumable.count
    add("text", type=Path, help="a UTF-8 file")
    add("folder", type=Path, help="for the checkpoints and the finished model")
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face hub, or a folder")
    add("--stages", type=count, default=4, help="processes over which the model is cut")
    add("--steps", type=count, default=100, help="where the run ends; raise it to train on")
    add("--length", type=count, default=512, help="tokens in a row")
    add("--batch-size", type=count, default=8, help="rows in a step")
    add("--learning-rate", type=resumable.rate, default=1e-4, help="of AdamW, after the warm-up")
    add("--save-every", type=count, default=10, metavar="STEPS", help="what a kill can lose")
    add("--seed", type=resumable.seed, default=0, help="of the order of the rows")
    return parser


def make_optimizer(learning_rate: float) -> optax.GradientTransformation:
    schedule = optax.linear_schedule(learning_rate / WARMUP_STEPS, learning_rate, WARMUP_STEPS - 1)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def report(line: str) -> None:
    tqdm.write(line)
    sys.stdout.flush()


class Run:
    """The loop around a trainer. A step's batch follows from its number, so that is its place."""

    def __init__(self, args: argparse.Namespace, launcher: Any) -> None:
        self.args, self.checkpoints = args, args.folder / "checkpoints"
        text = text_data.tidied(text_data.read_text(args.text))
        self.model = model = Checkpoint.find(args.model)
        if args.length > model.max_length:
            raise ValueError(f"--length is {args.length}, but the model takes {model.max_length}")
        if model.folder == (args.folder / "model").resolve():
            raise ValueError(f"the run would overwrite {model.folder}; give it another folder")
        tokens = np.array(model.load_tokenizer().encode(text).ids, np.int32)
        self.batches, self.held_out = text_data.masked_batches(
            tokens, args.length, args.batch_size, args.seed
        )
        self.settings = {name: getattr(args, name) for name in SETTINGS} | {
            "model": resumable.digest_of_files(model.weights.files),
            "text": hashlib.sha256(tokens).hexdigest()[:12],
        }
        report(f"{args.text.name} has {len(tokens):,} tokens")
        example, example_targets = self.batches[0]
        self.trainer = pa.blocking.Trainer(
            llama_training.make_model(model),
            llama_training.loss,
            make_optimizer(args.learning_rate),
            stages=args.stages,
            example=example,
            example_targets=example_targets,
            max_skipped=0,  # the same batch would only come again
            launcher=launcher,
        )

    def resume(self) -> None:
        if (extra := self.trainer.restore(self.checkpoints, missing_ok=True)) is not None:
            resumable.require_same_settings(self.args.folder, extra["settings"], self.settings)
            report(f"resumed at step {self.trainer.step_count}")

    def evaluate(self) -> None:
        loss = self.trainer.evaluate(*self.held_out)
        report(f"step {self.trainer.step_count}: held-out loss {loss:.4f}")

    def train(self, stop: list[int]) -> None:
        """Until the last step, or until `stop` has a signal. It ends with a finished save."""
        trainer, steps = self.trainer, self.args.steps
        saved_at = trainer.step_count

        def save() -> int:
            trainer.save(self.checkpoints, {"settings": self.settings}, keep=2, wait=False)
            return trainer.step_count

        with tqdm(initial=saved_at, total=steps, unit="step", disable=None) as bar:
            while trainer.step_count < steps and not stop:
                result = trainer.step(*self.batches[trainer.step_count])
                bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)
                bar.update()
                if bar.disable:  # the output goes to a log
                    report(f"step {result.step}: loss {result.loss:.4f}")
                if result.step % self.args.save_every == 0:
                    saved_at = save()
        if trainer.step_count > saved_at:
            save()
        trainer.saved()


def main(argv: list[str] | None = None, launcher: Any = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    args.folder = args.folder.expanduser()
    try:
        run = Run(args, launcher)
        args.folder.mkdir(parents=True, exist_ok=True)
        with run.trainer as trainer:
            run.resume()
            if trainer.step_count == 0:
                run.evaluate()
            with resumable.noting_stop_signals() as stop:
                run.train(stop)
            if stop:
                report(f"stopped at step {trainer.step_count}; run the same command to go on")
                return 128 + stop[0]
            run.evaluate()
            llama_training.export(run.model, trainer, args.folder / "model")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; the same command goes on from the last save\n")
    except pa.StageLost as error:
        parser.exit(1, f"{error}\nThe same command goes on from the last save.\n")
    except (ValueError, OSError, FloatingPointError, pa.CheckpointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    report(f"wrote {args.folder / 'model'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
