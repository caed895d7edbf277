import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import baseline, report, runner, workloads
from benchmarks.__main__ import make_parser, select
from benchmarks.launch import ROOT, ContenderFailed, launch
from benchmarks.measure import Result, Settings
from benchmarks.plan import Comparison, Contender, Metric

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--tiny", "--cpu", "--rounds", "1", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)


def answers(section, contenders, tmp_path, *more):
    chosen = ["--contenders", ",".join(contenders), *more]
    done = bench(section, *chosen, "--json", tmp_path / "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    [summary] = json.loads((tmp_path / "run.json").read_text())["sections"]
    assert list(summary["answers"]) == contenders
    for metric in summary["metrics"].values():
        assert list(metric["contenders"]) == contenders
    return Settings(**summary["workload"]), summary["answers"].values()


@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_planners_plans_give_one_loss():
    arguments = ["-m", "benchmarks.planner", "experts", "balance", "least", "speeds", "--tiny"]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| experts |") == 3 and "times as fast" in done.stdout


@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_large_model_is_loaded_trained_and_exported():
    arguments = ["-m", "benchmarks.large_model", "--tiny"]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| the export |" in done.stdout and "the tensors are right" in done.stdout


@pytest.mark.full
def test_the_chains_add_two(tmp_path):
    settings, found = answers("chain", ["pipeactor", "bare"], tmp_path)
    expected = [workloads.fingerprint(workloads.payload(size) + 2) for size, _ in settings.sizes]
    for answer in found:
        np.testing.assert_allclose(answer, np.ravel(expected), rtol=1e-6)


@pytest.mark.full
def test_the_reductions_add_both_ranks(tmp_path):
    settings, found = answers("all-reduce", ["pipeactor", "bare"], tmp_path)
    payloads = [workloads.payload(size) for size, _ in settings.sizes]
    expected = [workloads.fingerprint(payload + (payload + 1)) for payload in payloads]
    for answer in found:
        np.testing.assert_allclose(answer, np.ravel(expected), rtol=1e-6)


@pytest.mark.full
def test_the_training_steps_give_the_losses_of_sgd_by_hand(tmp_path):
    settings, found = answers(
        "train-small", ["pipeactor-1f1b", "jax-one-core", "jax-spmd"], tmp_path
    )
    inputs, targets = workloads.batch(settings)
    blocks = [workloads.block_weights(i, settings.width) for i in range(settings.blocks)]
    expected = []
    for _ in range(3):
        x, saved = inputs, []
        for w1, w2 in blocks:
            saved.append((x, hidden := np.tanh(x @ w1)))
            x = x + hidden @ w2
        expected.append(np.mean((x - targets) ** 2))
        grad = 2 * (x - targets) / x.size
        for (w1, w2), (x, hidden) in zip(blocks[::-1], saved[::-1], strict=True):
            inner = grad @ w2.T * (1 - hidden**2)
            w2 -= workloads.LEARNING_RATE * hidden.T @ grad
            grad = grad + inner @ w1.T
            w1 -= workloads.LEARNING_RATE * x.T @ inner
    for answer in found:
        np.testing.assert_allclose(answer, expected, rtol=1e-5)


@pytest.mark.full
def test_the_transformer_learns_alike_in_one_process_and_in_pipelines(tmp_path):
    contenders = ["pipeactor-1f1b", "jax-one-core", "jax-spmd"]
    settings, (ours, alone, spmd) = answers("train-transformer", contenders, tmp_path)
    np.testing.assert_allclose([ours, spmd], [alone, alone], rtol=1e-5)
    assert alone[0] == pytest.approx(np.log(settings.vocabulary), rel=0.01)  # as by chance
    assert alone[0] > alone[1] + 0.01 > alone[2] + 0.02


@pytest.mark.full
def test_the_real_step_learns_alike_in_one_process_and_sharded(tmp_path):
    contenders = ["pipeactor", "jax", "jax-fsdp", "jax-spmd"]
    _, (ours, alone, *sharded) = answers("real-long-float32", contenders, tmp_path)
    np.testing.assert_allclose([ours, *sharded], [alone] * 3, rtol=1e-5)
    assert alone[0] > alone[1] + 1e-3 > alone[2] + 2e-3


@pytest.mark.full
def test_a_mask_that_hides_nothing_changes_no_loss(tmp_path):
    contenders = ["pipeactor-layers-mean", "pipeactor-model-masked"]
    _, (plain, masked) = answers("masked-transformer", contenders, tmp_path)
    np.testing.assert_allclose(masked, plain, rtol=1e-5)
    assert plain[0] > plain[1] > plain[2]


@pytest.mark.full
def test_the_contrastive_step_gives_the_losses_of_plain_jax(tmp_path):
    _, [ratios] = answers("contrastive-memory", ["pipeactor-1f1b-8"], tmp_path)
    np.testing.assert_allclose(ratios, [1, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("contenders", "expected"),
    [
        ("pipeactor-zb-v,jax-spmd", ["pipeactor-zb-v", "baseline-zb-v", "jax-spmd"]),
        ("pipeactor-zb-v,baseline-1f1b", ["baseline-1f1b", "pipeactor-zb-v"]),
    ],
)
def test_a_baseline_runs_beside_each_of_ours_unless_some_are_named(contenders, expected, tmp_path):
    args = make_parser().parse_args(["train-large", "--baseline=v1", "--contenders", contenders])
    [comparison] = select(args, tmp_path)
    assert {c.name: c.source for c in comparison.contenders} == {
        name: tmp_path if name.startswith("baseline") else None for name in expected
    }


def test_a_baseline_imports_the_package_of_its_revision(tmp_path, monkeypatch):
    repository, exported = tmp_path / "repository", tmp_path / "exported"
    for package in ("pipeactor", "benchmarks"):
        (repository / package).mkdir(parents=True)
        (repository / package / "__init__.py").write_text(f"raise SystemExit('old {package}')")
    git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Old"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    monkeypatch.setattr(baseline, "ROOT", repository)
    exported.mkdir()
    baseline.export("HEAD", exported)
    with pytest.raises(ContenderFailed, match="old pipeactor"):
        next(launch(Contender("baseline", "chain_pipeactor", source=exported), {}, [], timeout=60))


@pytest.mark.parametrize(
    ("options", "unit", "figures", "cell"),
    [
        ({"schedule": "1f1b"}, "ms", (10.0, 8.0), "50%"),  # 8 slots of work take 5: 1.6 times
        ({}, "calls/s", (15.0, 10.0), "75%"),
    ],
)
def test_the_share_of_the_ideal_is_against_one_core(options, unit, figures, cell):
    contenders = [Contender("pipeline", "", options, serial="one"), Contender("one", "")]
    metrics = [Metric("m", unit, ideal=True)]
    comparison = Comparison("section", "Title", {"microbatches": 4}, contenders, metrics)
    records = {
        c.name: runner.Record([Result({"m": v})]) for c, v in zip(contenders, figures, strict=True)
    }
    text = report.render(report.summarise(runner.Outcome(comparison, records, [])))
    cells = [line.split("|")[-2].strip() for line in text.splitlines() if line.startswith("| ")]
    assert [cells[0], *cells[2:]] == ["share of ideal", cell, ""]


def test_figures_are_given_after_every_run(monkeypatch):
    monkeypatch.setattr(runner, "launch", lambda *_: (Result({"m": 1.0}) for _ in "1"))
    comparison = Comparison("section", "Title", {}, [Contender("a", "")], [Metric("m", "ms")])
    outcomes = runner.run([comparison], rounds=2, gpus=[], timeout=1)
    seen = [(len(each.records["a"].results), each.finished) for each in outcomes]
    assert seen == [(1, False), (2, False), (2, True)]


@pytest.mark.parametrize(("interleave", "order"), [(True, "abcabca"), (False, "aaabbcc")])
def test_contenders_take_turns_and_outlast_one_that_fails(interleave, order):
    taken = []

    def contender(name, pauses, end):
        for _ in range(pauses):
            taken.append(name)
            yield None
        taken.append(name)
        if isinstance(end, Exception):
            raise end
        yield end

    ends = {"a": Result({"m": 1}), "b": ContenderFailed(), "c": Result({"m": 2})}
    runs = {name: contender(name, 1 + (name == "a"), end) for name, end in ends.items()}
    assert dict(runner.take_turns(runs, interleave)) == ends
    assert "".join(taken) == order


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0], [1.0, float("nan")]])
def test_another_answer_is_a_disagreement(wrong):
    given = {"a": [1.0, 2.0], "b": [1.0, 2.000001], "c": wrong}
    records = {name: runner.Record([Result(answer=answer)]) for name, answer in given.items()}
    [problem] = runner.disagreements(records, tolerance=1e-5)
    assert problem.startswith("c computed")


@pytest.mark.parametrize(
    ("unit", "best", "ratio", "figure", "cell"),
    [
        ("ms", False, "lead", "8.00", "4.00x"),
        ("calls/s", False, "lead", "8.00", "0.25x"),
        ("MiB", False, "share", "8.00", "400.0%"),
        ("ms", True, "lead", "7.00", "7.00x"),
        ("calls/s", True, "lead", "9.00", "10.00x"),
    ],
)
def test_ratios_are_the_right_way_up(unit, best, ratio, figure, cell):
    rounds = {"pipeactor": [1.0, 2.0, 90.0], "peer": [8.0, 7.0, 9.0]}
    contenders = [Contender(name, "") for name in rounds]
    comparison = Comparison("section", "Title", {}, contenders, [Metric("m", unit, best)], ratio)
    records = {name: runner.Record([Result({"m": v}) for v in rounds[name]]) for name in rounds}
    text = report.render(report.summarise(runner.Outcome(comparison, records, [])))
    [row] = [line.split("|")[2:-1] for line in text.splitlines() if line.startswith("| peer")]
    assert [each.strip() for each in row] == [figure, "7.00 to 9.00", cell]


def test_a_contender_that_gives_no_result_fails_the_run():
    done = bench("compute", "--contenders", "jax-one-core", "--timeout", "0.01")
    assert done.returncode == 1
    assert "FAILED jax-one-core:\n    no result after 0.01 s" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chian"], "no section 'chian'"),
        (["chain", "--contenders", "torch*"], "matches 'torch*'"),
        (["chain", "--baseline", "no-such-revision"], "cannot export 'no-such-revision'"),
    ],
)
def test_a_wrong_name_is_refused(arguments, message):
    done = bench(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
