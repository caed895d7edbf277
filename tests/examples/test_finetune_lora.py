"""The LoRA example: on a tiny random GPT-2 by default, and on distilgpt2 with --full."""

import functools
import importlib
import re
import signal

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import pipeactor as pa
from tests.examples.test_gpt2 import WORDS, downloaded, plain_logits, tiny, tiny_weights
from tests.support import ROOT, assert_same_bits, python

__all__ = ["downloaded", "tiny"]  # fixtures

pytest.importorskip("grain")

TOKENS = np.random.default_rng(0).choice(len(WORDS), 161, p=[0.5, 0.3, *[0.025] * 8])
SMALL = ["--length", 8, "--batch-size", 1, "--rank", 2, "--learning-rate", 0.02]
SMALL += ["--evaluate-every", 3, "--save-every", 2, "--keep", 2]


@pytest.fixture
def example(examples_folder):
    return importlib.import_module("finetune_lora")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(WORDS[token] for token in TOKENS))
    return path


def scalars(folder):
    """What TensorBoard shows: by tag, each step with its value."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}


def assert_same_export(one, other):
    for file in ("adapters.safetensors", "model.safetensors"):
        assert_same_bits(load_file(one / "model" / file), load_file(other / "model" / file))


@pytest.mark.full
def test_stopped_by_sigterm_and_resumed_it_ends_with_the_same_bits(
    example, tiny, text, tmp_path, monkeypatch, capsys
):
    def run(folder, *more):
        arguments = [folder, "--model", tiny, "--text", text, "--steps", 12, *SMALL, *more]
        return example.main(list(map(str, arguments)), pa.InProcess())

    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    assert run(whole) == 0

    def step(trainer, *args, usual=pa.blocking.Trainer.step, **options):
        if trainer.step_count == 4:  # the fifth is between saves and between evaluations
            signal.raise_signal(signal.SIGTERM)
        return usual(trainer, *args, **options)

    monkeypatch.setattr(pa.blocking.Trainer, "step", step)
    assert run(stopped) == 128 + signal.SIGTERM
    assert not (stopped / "model").exists()
    assert run(stopped) == 0
    printed = capsys.readouterr()
    assert "stopped at step 5" in printed.out and "resumed at step 5" in printed.out

    assert_same_export(stopped, whole)
    shown = scalars(stopped)
    assert shown == scalars(whole)
    assert [step for step, _ in shown["train/loss"]] == list(range(1, 13))
    kept = sorted(path.name for path in (stopped / "checkpoints").glob("step-*"))
    assert kept == ["step-00000010", "step-00000012"]

    @jax.jit
    def held_out_loss(weights):
        rows = np.stack([TOKENS[-17:-8], TOKENS[-9:]])
        logits = jax.vmap(functools.partial(plain_logits, weights))(rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    merged = load_file(whole / "model" / "model.safetensors")
    (_, first), *_, (_, last) = shown["held_out/loss"]
    expected = [held_out_loss(tiny_weights()), held_out_loss(merged)]
    np.testing.assert_allclose([first, last], expected, rtol=1e-4)
    assert last < first
    changed = {name for name, w in tiny_weights().items() if not np.array_equal(w, merged[name])}
    assert changed == {f"h.{i}.attn.{part}.weight" for i in (0, 1) for part in ("c_attn", "c_proj")}


@pytest.mark.full
def test_a_run_is_not_resumed_with_other_settings(example, tiny, text, tmp_path, capsys):
    def run(*more):
        arguments = [tmp_path / "run", "--model", tiny, "--text", text, "--steps", 1, *SMALL, *more]
        return example.main(list(map(str, arguments)), pa.InProcess())

    assert run() == 0
    with pytest.raises(SystemExit):
        run("--learning-rate", 0.01)
    assert "another --learning-rate (0.02, not 0.01)" in capsys.readouterr().err
    text.write_text("the " + text.read_text())
    with pytest.raises(SystemExit):
        run()
    assert "another --text" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("real", [False, True], ids=["tiny", "distilgpt2"])
def test_the_script_resumes_after_a_signal_from_outside(real, tmp_path, request):
    if real:
        options = ["--model", request.getfixturevalue("downloaded"), "--evaluate-every", 4]
        options += ["--length", 16, "--batch-size", 4]
    else:
        options = ["--model", request.getfixturevalue("tiny"), *SMALL]

    def run(folder, steps, stop_at=None):
        script = ROOT / "examples" / "finetune_lora.py"
        with python(script, tmp_path / folder, "--steps", steps, *options) as process:
            if stop_at and any(line.startswith(stop_at) for line in process.stdout):
                process.terminate()
            out, err = process.communicate(timeout=400)
        assert process.returncode == (128 + signal.SIGTERM if stop_at else 0), err
        return out

    stop = int(re.search(r"stopped at step (\d+)", run("stopped", 5000, ("step 3", "step 4")))[1])
    assert f"resumed at step {stop}" in run("stopped", stop + 8)
    losses = re.findall(r"held-out loss ([\d.]+)", run("whole", stop + 8))
    assert_same_export(tmp_path / "stopped", tmp_path / "whole")
    assert float(losses[-1]) < float(losses[0])


def test_a_text_reads_the_same_however_it_was_saved(examples_folder, tmp_path):
    data, path = importlib.import_module("text_data"), tmp_path / "text.txt"
    path.write_bytes(b"\xef\xbb\xbfcafe\xcc\x81\r\nau lait\r")
    assert data.read_text(path) == "café\nau lait\n"
    assert 'The "assert" statement' in data.read_text(None)


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([], "café".encode("cp1252"), "is not UTF-8 text"),
        ([], "a stage".encode("utf-16-le"), "has zero bytes"),
        ([], b"", "the text has 0 tokens, but rows of 8 need at least 17"),
        (["--text", "absent.txt"], None, "cannot read absent.txt"),
        (["--length", 31], None, "--length is 31, but the model takes 30"),
        (["--steps", 0], None, "--steps: must be at least 1"),
        (["--seed", -1], None, "--seed"),
        (["--learning-rate", "nan"], None, "--learning-rate"),
    ],
)
def test_bad_input_is_refused(example, tiny, text, tmp_path, arguments, content, message, capsys):
    if content is not None:
        text.write_bytes(content)
    arguments = [tmp_path / "run", "--model", tiny, "--text", text, *SMALL, *arguments]
    with pytest.raises(SystemExit):
        example.main(list(map(str, arguments)))
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
