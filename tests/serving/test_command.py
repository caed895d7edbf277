"""`pipeactor serve` as a process, with its stages started by itself or by hand."""

import asyncio
import contextlib
import importlib.util
import json
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

from pipeactor import cli
from tests.launch.test_ray import ray_folder  # noqa: F401
from tests.scale import isolation
from tests.serving import folders
from tests.serving.test_http import connect
from tests.support import ROOT, eventually, finished, is_running, python, reserved_port

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@contextlib.asynccontextmanager
async def serving(folder, *arguments, **options):
    command = "-m", "pipeactor", "serve", folder, "--name", "tiny", "--port", 0, *arguments
    with python(*command, **options) as server:
        line = await asyncio.to_thread(server.stdout.readline)
        assert line.startswith("Serving tiny at http://127.0.0.1:"), line or server.stderr.read()
        yield server, line.split()[-1]


@pytest.mark.parametrize("launcher", ["local", "external"])
@pytest.mark.sample("external")
async def test_it_serves_until_sigterm(launcher, tmp_path, reference):
    folder, env = folders.write(tmp_path / "tiny", "qwen3"), {"PIPEACTOR_API_KEY": "sesame"}
    (tmp_path / "torch.py").write_text("import os; os._exit(3)")  # it must not be imported
    env["PYTHONPATH"] = f"{ROOT}:{tmp_path}"
    async with contextlib.AsyncExitStack() as stack:
        arguments, stages = ["--memory", "1GiB,2GiB"], []
        if launcher == "external":
            arguments += ["--coordinator", f"127.0.0.1:{stack.enter_context(reserved_port())}"]
            env["PIPEACTOR_TOKEN"] = "a token that only this test knows"
            for rank in (0, 1):
                command = "-m", "pipeactor.stage", "--rank", rank, *arguments[2:]
                stages.append(stack.enter_context(python(*command, env=env)))
        server, url = await stack.enter_async_context(serving(folder, *arguments, env=env))
        stages += psutil.Process(server.pid).children()
        client = await stack.enter_async_context(connect(url, "sesame"))
        options = {"model": "tiny", "prompt": folders.prompts()[0], "logprobs": 0}
        [choice] = (await client.completions.create(**options, echo=True, max_tokens=0)).choices
        expected = reference["tiny"]["qwen3"]["logprobs"]
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected, atol=3e-4)
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="other").models.list()

        options |= {"max_tokens": 7000, "logit_bias": {257: -100}}
        stream = await client.completions.create(**options, stream=True)
        server.terminate()
        with pytest.raises(openai.APIError, match="closed"):
            [chunk async for chunk in stream]
        status, _, err = await finished(server)
        assert status == 0 and "Traceback" not in err, err
        assert len(stages) == 2
        await eventually(lambda: not any(is_running(stage.pid) for stage in stages))


async def on_ray(folder):
    async with serving(folder, "--launcher", "ray", "--resources", "CPU=0.5") as (_, url):
        async with connect(url) as client:
            options = {"prompt": folders.prompts()[0], "logprobs": 0, "echo": True, "max_tokens": 0}
            [choice] = (await client.completions.create(model="tiny", **options)).choices
    Path(folder, "found.json").write_text(json.dumps(choice.logprobs.token_logprobs[1:]))


@pytest.mark.full
@pytest.mark.privileged
def test_it_serves_on_ray(ray_folder, reference):  # noqa: F811
    pytest.importorskip("ray")
    isolation.run(on_ray, folder := folders.write(Path(ray_folder, "tiny"), "mistral"))
    found = json.loads((folder / "found.json").read_text())
    np.testing.assert_allclose(found, reference["tiny"]["mistral"]["logprobs"], atol=3e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "an API key is required"),
        (["--port", "70000"], "port must be less than 65536"),
        (["--max-body", "much"], "max_body must be a positive size"),
        (["--context", "8001"], "the context must be from 2 to 8000 tokens, not 8001"),
        (["--resources", "CPU=2"], "--resources does not apply to --launcher local"),
    ],
)
def test_a_bad_option_is_named(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PIPEACTOR_API_KEY", raising=False)
    assert (
        cli.main(["serve", str(folders.write(tmp_path / "tiny")), "--port", "0", *arguments]) == 1
    )
    assert message in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_lm_eval_gets_the_log_likelihoods_that_it_gets_from_transformers(download, tmp_path):
    for package in ("torch", "lm_eval"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"it needs {package}")
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    facts = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Iceland": "Reykjavík"}
    rows = [{"country": country, "answer": i} for i, country in enumerate(facts)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(facts.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))

    async def evaluate(model, arguments):
        command = "-m", "lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"
        output = "--log_samples", "--output_path", tmp_path / model
        offline = {
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(tmp_path),
        }
        with python(
            *command, "--tasks", tmp_path / "capitals.yaml", *output, env=offline
        ) as process:
            status, _, err = await finished(process, 400)
        assert status == 0, err
        [samples] = (tmp_path / model).rglob("samples_*.jsonl")
        answers = [
            each
            for line in samples.read_text().splitlines()
            for each in json.loads(line)["filtered_resps"]
        ]
        return [float(score) for score, _ in answers], [is_greedy for _, is_greedy in answers]

    theirs = await evaluate("hf", f"pretrained={folder},dtype=float32")
    async with serving(folder, "--dtype", "float32") as (_, url):
        ours = await evaluate(
            "local-completions", f"model=tiny,tokenizer={folder},base_url={url}/completions"
        )
    assert len(ours[0]) == 16 and ours[1] == theirs[1]
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-3)
