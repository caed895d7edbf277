"""Fine-tune GPT-2 on a text with LoRA, in a run that can be stopped and started again.

    python examples/finetune_lora.py my-run --text book.txt --steps 200
    tensorboard --logdir my-run
    python examples/gpt2.py --model my-run/model "Once upon a time"

On SIGTERM or Ctrl-C it finishes its step, saves and exits. The same command then goes on from
there, and ends with the same bits as a run that was never stopped.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from typing import Any

import jax
import optax
import resumable
import text_data
from gpt2_model import DEFAULT_MODEL, Checkpoint
from lora_model import export, lora_layers
from tensorboardX import SummaryWriter
from tqdm import tqdm

import pipeactor as pa

WARMUP_STEPS = 10
SETTINGS = ["rank", "length", "batch_size", "learning_rate", "evaluate_every", "seed"]
"""What has to stay the same when a run is resumed, as do the model and the text."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, count = parser.add_argument, resumable.count
    add("folder", type=Path, help="for checkpoints, TensorBoard's files and the finished model")
    add("--text", type=Path, help="a UTF-8 file; by default, the documentation in Python's help()")
    add("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    add("--stages", type=count, default=2)
    add("--steps", type=count, default=200, help="where the run ends; raise it to train on")
    add("--rank", type=count, default=8, help="of the adapters")
    add("--length", type=count, default=128, help="tokens in a row")
    add("--batch-size", type=count, default=8, help="rows in a step")
    add("--learning-rate", type=resumable.rate, default=1e-3)
    add("--evaluate-every", type=count, default=20, metavar="STEPS")
    add("--save-every", type=count, default=20, metavar="STEPS")
    add("--keep", type=count, default=3, help="how many checkpoints to keep")
    add("--seed", type=resumable.seed, default=0)
    return parser


def token_loss(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
    return loss, {"accuracy": (logits.argmax(-1) == targets).mean()}


def make_optimizer(args: argparse.Namespace) -> Any:
    """It halves its rate when the held-out loss has not improved in two evaluations."""
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_constant_schedule(0.0, args.learning_rate, WARMUP_STEPS)),
        optax.contrib.reduce_on_plateau(0.5, patience=2, accumulation_size=args.evaluate_every),
    )


class Run:
    """The loop around a trainer. All that it needs to go on is in a checkpoint's `extra`."""

    def __init__(self, args: argparse.Namespace, launcher: Any) -> None:
        self.args, self.checkpoints = args, args.folder / "checkpoints"
        self.model = model = Checkpoint.find(args.model)
        if args.length > model.max_length:
            raise ValueError(f"--length is {args.length}, but the model takes {model.max_length}")
        if model.folder.resolve() == (args.folder / "model").resolve():
            raise ValueError(f"the run would overwrite {model.folder}; give it another folder")
        tokens = model.tokenizer.encode(text_data.read_text(args.text)).ids
        rows, held_out = text_data.split_rows(tokens, args.length)
        self.batches = text_data.loader(rows, args.batch_size, args.seed)
        self.held_out = text_data.inputs_and_targets(held_out)
        self.settings = {name: getattr(args, name) for name in SETTINGS}
        self.settings["text"] = hashlib.sha256(rows.tobytes()).hexdigest()[:12]
        # No checkpoint has the pretrained weights.
        self.settings["model"] = resumable.digest_of_files(model.weights.files)
        self.trainer = pa.blocking.Trainer(
            lora_layers(model, args.rank),
            token_loss,
            make_optimizer(args),
            has_aux=True,
            stages=args.stages,
            microbatches=4,
            seed=args.seed,
            launcher=launcher,
        )
        self.held_out_loss: float | None = None

    def resume(self) -> None:
        if (extra := self.trainer.restore(self.checkpoints, missing_ok=True)) is None:
            return
        resumable.require_same_settings(self.args.folder, extra["settings"], self.settings)
        self.batches.set_state(extra["loader"])
        self.held_out_loss = extra["held_out_loss"]
        print(f"resumed at step {self.trainer.step_count}", flush=True)

    def save(self) -> None:
        """It returns once the state is captured. The files are written while training goes on."""
        extra = {
            "loader": self.batches.get_state(),
            "held_out_loss": self.held_out_loss,
            "settings": self.settings,
        }
        self.trainer.save(
            self.checkpoints, extra, keep=self.args.keep, only="trainable", wait=False
        )

    def evaluate(self, board: SummaryWriter) -> float:
        step = self.trainer.step_count
        loss, metrics = self.trainer.evaluate(*self.held_out, aux=True)
        accuracy, plateau = float(metrics["accuracy"]), self.trainer.optimizer_state()[-1]
        board.add_scalar("held_out/loss", loss, step)
        board.add_scalar("held_out/accuracy", accuracy, step)
        board.add_scalar("train/rate_scale", float(plateau.scale), step)
        tqdm.write(f"step {step}: held-out loss {loss:.4f}, accuracy {accuracy:.3f}")
        sys.stdout.flush()
        return loss

    def train(self, stop: list[int]) -> None:
        """Until the last step, or until `stop` has a signal. It ends with a finished save."""
        args, trainer = self.args, self.trainer
        saved_at = trainer.step_count
        # TensorBoard forgets what a run that was killed has logged since its last checkpoint.
        board = SummaryWriter(str(args.folder / "tensorboard"), purge_step=saved_at + 1)
        with board, tqdm(initial=saved_at, total=args.steps, unit="step", disable=None) as bar:
            if self.held_out_loss is None:
                self.held_out_loss = self.evaluate(board)
            while trainer.step_count < args.steps and not stop:
                # `trainer.steps` would read a batch ahead of the position that `save` records.
                x, targets = next(self.batches)
                result = trainer.step(x, targets, optimizer_args={"value": self.held_out_loss})
                if result.skipped:
                    raise ValueError(f"step {result.step + 1} is not finite; try a lower rate")
                board.add_scalar("train/loss", result.loss, result.step)
                board.add_scalar("train/gradient_norm", result.grad_norm, result.step)
                bar.set_postfix(loss=f"{result.loss:.3f}", refresh=False)
                bar.update()
                if result.step % args.evaluate_every == 0:
                    self.held_out_loss = self.evaluate(board)
                if result.step % args.save_every == 0:
                    board.flush()
                    self.save()
                    saved_at = result.step
            if trainer.step_count > saved_at:
                self.save()
            trainer.saved()
            if not stop and trainer.step_count % args.evaluate_every:
                self.evaluate(board)  # not kept, or a longer run would depend on where this ended


def main(argv: list[str] | None = None, launcher: Any = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    args.folder = args.folder.expanduser()
    try:
        run = Run(args, launcher)
        args.folder.mkdir(parents=True, exist_ok=True)
        with resumable.noting_stop_signals() as stop, run.trainer as trainer:
            run.resume()
            run.train(stop)
            if trainer.step_count < args.steps:
                print(f"stopped at step {trainer.step_count}; run the same command to go on")
                return 128 + stop[0]
            export(run.model, trainer, args.folder / "model")
    except (ValueError, OSError, pa.CheckpointError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(f"wrote {args.folder / 'model'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
