"""The main example: on a tiny random Llama by default, and on SmolLM2 with --full."""

import importlib
import os
import re
import signal

import jax
import numpy as np
import optax
import psutil
import pytest
from safetensors.numpy import load_file

import pipeactor as pa
from tests.examples import tiny_llama
from tests.examples.test_llama import plain_logits
from tests.support import ROOT, assert_close, assert_same_bits, download_model_of, python

pytest.importorskip("grain")

# 60 tokens: three full rows and a padded one to train on, and 6 held out in a padded one
TEXT = "a stage sends again\n" * 3
END = len(TEXT) - len(TEXT) // 10
SMALL = ["--length", 16, "--batch-size", 4, "--learning-rate", 0.01, "--save-every", 2]


@pytest.fixture
def example(examples_folder):
    return importlib.import_module("finetune_llama")


def tied_weights():
    weights = tiny_llama.random_weights()
    del weights["lm_head.weight"]
    return weights


@pytest.fixture
def tiny(tmp_path):
    return tiny_llama.write(tmp_path / "tiny", tied_weights(), tie_word_embeddings=True)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def plain_loss(weights, pieces):
    """The mean loss of every token but the first of each piece, with no padding and no mask."""
    weights = {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights
    nll = optax.softmax_cross_entropy_with_integer_labels
    total = sum(nll(plain_logits(weights, piece[:-1]), piece[1:]).sum() for piece in pieces)
    return total / sum(len(piece) - 1 for piece in pieces)


@pytest.mark.full
def test_stopped_and_resumed_it_trains_as_one_process_does(
    example, tiny, text, tmp_path, monkeypatch, capsys
):
    def run(*more):
        arguments = [text, tmp_path / "run", "--model", tiny, "--steps", 5, *SMALL, *more]
        return example.main(list(map(str, arguments)), pa.InProcess())

    def step(trainer, *args, usual=pa.blocking.Trainer.step):
        if trainer.step_count == 2:  # the third is between saves
            signal.raise_signal(signal.SIGTERM)
        return usual(trainer, *args)

    monkeypatch.setattr(pa.blocking.Trainer, "step", step)
    assert run() == 128 + signal.SIGTERM
    assert not (tmp_path / "run" / "model").exists()
    assert run("--stages", 2) == 0
    printed = capsys.readouterr().out
    assert "stopped at step 3" in printed and "resumed at step 3" in printed

    tokens = np.array(list(TEXT.encode()))
    rows = [tokens[:END][start : start + 17] for start in range(0, END - 1, 16)]
    weights, optimizer = tied_weights(), example.make_optimizer(0.01)
    state, losses = optimizer.init(weights), []

    @jax.jit
    def plain_step(weights, state):  # every batch is the whole text
        loss, gradient = jax.value_and_grad(plain_loss)(weights, rows)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    for _ in range(5):
        weights, state, loss = plain_step(weights, state)
        losses.append(loss)
    assert_close(list(map(float, re.findall(r": loss (.*)", printed))), losses, atol=2e-4)
    assert losses[-1] < losses[0]
    held_out = jax.jit(lambda weights: plain_loss(weights, [tokens[END - 1 :]]))
    shown = list(map(float, re.findall(r"held-out loss (.*)", printed)))
    assert_close(shown, [held_out(tied_weights()), held_out(weights)], atol=2e-4)
    exported = example.Checkpoint.find(str(tmp_path / "run" / "model"))
    assert_close(dict(exported.weights), weights, atol=2e-4)


def test_an_untied_model_is_exported_as_it_was_read(examples_folder, tmp_path):
    training, weights = importlib.import_module("llama_training"), tiny_llama.random_weights()
    model = training.Checkpoint.find(str(tiny_llama.write(tmp_path / "untied", weights)))
    params, tokens = jax.jit(lambda: training.init(model))(), np.arange(9)
    logits = jax.jit(lambda params: training.predict(model, params, tokens[None]))(params)
    assert_close(logits[0], jax.jit(plain_logits)(weights, tokens), atol=1e-4)
    assert_same_bits(training.named_tensors(model, params), weights)


@pytest.mark.parametrize("count", [20, 35, 36, 37, 400])
def test_each_token_is_a_target_once_in_an_epoch_or_held_out(examples_folder, count):
    data = importlib.import_module("text_data")
    batches, held_out = data.masked_batches(np.arange(count), 8, 1, seed=0)
    rows = -(-(count - 1 - held_out[1]["mask"].sum()) // 8)
    seen = []
    for inputs, targets in [*(batches[index] for index in range(rows)), held_out]:
        assert np.array_equal((inputs + 1)[targets["mask"]], targets["tokens"][targets["mask"]])
        seen += list(targets["tokens"][targets["mask"]])
    assert sorted(seen) == list(range(1, count))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffcafe\u0301 noir\r\n\r\n  fin",
        "café\xa0noir \n \t\n  fin\n\n\n",
        "café noir\r\r  fin\r",
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(examples_folder, text, content):
    data = importlib.import_module("text_data")
    text.write_bytes(content.encode())
    assert data.tidied(data.read_text(text)) == "café noir\n\n  fin\n"


@pytest.mark.full
def test_a_run_is_not_resumed_with_other_settings(example, tiny, text, tmp_path, capsys):
    def refusal(*more):
        arguments = [text, tmp_path / "run", "--model", tiny, "--stages", 1, "--steps", 1, *SMALL]
        try:
            example.main(list(map(str, [*arguments, *more])), pa.InProcess())
        except SystemExit:
            return capsys.readouterr().err

    assert refusal() is None
    assert "another --seed (0, not 1)" in refusal("--seed", 1)
    doubled = {name: 2 * array for name, array in tied_weights().items()}
    other = tiny_llama.write(tmp_path / "other", doubled, tie_word_embeddings=True)
    assert "another --model" in refusal("--model", other)
    text.write_text("the " + TEXT)
    assert "another --text" in refusal()


def run_script(*arguments, stop_with=None):
    """A signal goes to the process group, as a terminal's does, once the fifth step is shown."""
    script = ROOT / "examples" / "finetune_llama.py"
    with python(script, *arguments, start_new_session=True) as process:
        stages = []
        if stop_with and any(line.startswith("step 5:") for line in process.stdout):
            stages = psutil.Process(process.pid).children()
            os.killpg(process.pid, stop_with)
        out, err = process.communicate(timeout=400)
    assert not psutil.wait_procs(stages, timeout=30)[1]
    assert process.returncode in ((128 + stop_with, -signal.SIGKILL) if stop_with else (0,)), err
    return out


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_script_ends_with_the_same_bits_after_ctrl_c_and_after_a_kill(tiny, text, tmp_path):
    def run(folder, steps, stop_with=None):
        options = ["--model", tiny, "--steps", steps, *SMALL, "--batch-size", 3]
        return run_script(text, tmp_path / folder, *options, stop_with=stop_with)

    stop = int(re.search(r"stopped at step (\d+)", run("stopped", 5000, signal.SIGINT))[1])
    run("killed", 5000, signal.SIGKILL)
    steps = stop + 30
    assert f"resumed at step {stop}" in run("stopped", steps)
    assert "resumed at step" in run("killed", steps)
    run("whole", steps)
    whole, *others = (
        load_file(tmp_path / folder / "model" / "model.safetensors")
        for folder in ("whole", "stopped", "killed")
    )
    assert_same_bits(others, [whole, whole])


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_loss_of_smollm2_falls(tmp_path):
    model = download_model_of("llama_checkpoint")
    options = ["--model", model, "--steps", 4, "--length", 64, "--batch-size", 4]
    out = run_script(ROOT / "pipeactor" / "demo" / "story.txt", tmp_path / "run", *options)
    before, after = map(float, re.findall(r"held-out loss (.*)", out))
    assert after < before < 5  # a model that is computed wrongly is near log(49152) = 10.8


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([], "café".encode("cp1252"), "is not UTF-8 text"),
        ([], TEXT.encode("utf-16"), "is not UTF-8 text"),
        ([], b"", "the text has 0 tokens, and needs at least 20"),
        (["--length", 8001], None, "--length is 8001, but the model takes 8000"),
        (["--stages", 400], None, "stages, not 400"),
        (["--batch-size", 0], None, "--batch-size: must be at least 1"),
        (["--learning-rate", "inf"], None, "--learning-rate: must be a positive number"),
    ],
)
def test_bad_input_is_refused(example, tiny, text, tmp_path, arguments, content, message, capsys):
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(SystemExit):
        example.main(list(map(str, [text, tmp_path / "run", "--model", tiny, *SMALL, *arguments])))
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*"))
