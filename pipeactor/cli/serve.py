"""`pipeactor serve`: a Hugging Face model behind OpenAI's HTTP API."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

HELP = "serve a Llama, Mistral, Qwen or Gemma model over OpenAI's HTTP API, on several stages"

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KEY = "PIPEACTOR_API_KEY"
_NEEDED = (
    "jinja2",
    "llguidance",
    "prometheus_client",
    "pydantic",
    "starlette",
    "transformers",
    "uvicorn",
)
_SERVER = ("host", "port", "max_waiting", "max_body", "context", "page_size", "max_sequences")
_PIPELINE = ("cache_memory", "stages", "memory", "speeds", "restarts", "start_timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group().add_argument
    which(
        "path", nargs="?", metavar="MODEL", help=f"a folder or a name (default: {_DEFAULT_MODEL})"
    )
    which("--model", help="the same")
    add = parser.add_argument
    add("--name", help="what requests call the model (default: MODEL)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the files' own")
    add("--quantize", choices=["int8"], help="hold the matrices so")

    add = parser.add_argument_group("the cache").add_argument
    add("--context", type=int, help="tokens of a prompt and its reply (default: all that fit)")
    add("--cache-memory", metavar="SIZE", help="on all stages together, such as 4GiB")
    add("--page-size", type=int, help="tokens in a page (default: 16)")
    add("--max-sequences", type=int, help="replies that are written at once (default: 32)")

    add = parser.add_argument_group("the web server").add_argument
    add("--host", help="default: 127.0.0.1; any other than loopback needs a key")
    add("--port", type=int, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"default: ${_KEY}, which other users cannot see")
    add("--max-waiting", type=int, help="replies that may wait, before 429 (default: 256)")
    add("--max-body", metavar="SIZE", help="the largest request, before 413 (default: 2MiB)")

    add = parser.add_argument_group("the stages").add_argument
    add("--stages", type=int, help="default: 2, or one for each entry of --memory or --speeds")
    add("--memory", type=_sizes, metavar="SIZE,...", help="what all stages, or each, may use")
    add("--speeds", type=_speeds, metavar="X,...", help="how fast each stage's machine is")
    add("--restarts", type=int, help="how often a lost stage is replaced (default: 100)")
    add("--start-timeout", type=float, metavar="SECONDS", help="default: 600")
    add("--launcher", choices=["local", "external", "ray"], help="default: local")
    add("--coordinator", metavar="HOST:PORT", help="where external stages join")
    add("--platform", choices=["cpu", "gpu", "tpu"], help="for local and ray")
    add("--resources", type=_resources, metavar="NAME=N,...", help="what ray reserves for a stage")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise ValueError(f"{missing[0]} is not installed; pip install 'pipeactor[serve]'")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that there is no PyTorch
    from pipeactor import serving

    model = args.path or args.model or _DEFAULT_MODEL
    options = {n: v for n in (*_SERVER, *_PIPELINE) if (v := getattr(args, n)) is not None}
    if not (args.speeds or isinstance(args.memory, list)):
        options.setdefault("stages", 2)

    def load() -> serving.LanguageModel:
        with _without_torch():
            return serving.load(model, dtype=args.dtype, quantize=args.quantize)

    serving.serve(
        load,
        name=args.name or model,
        api_key=os.environ.get(_KEY) if args.api_key is None else args.api_key,
        launcher=_launcher(args),
        **options,
    )
    return 0


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """`transformers` imports PyTorch if it finds it at its first use, which takes 500 MiB."""
    modules: dict[str, Any] = sys.modules
    if is_first := modules.keys().isdisjoint({"torch", "transformers"}):
        modules["torch"] = None
    try:
        yield
    finally:
        if is_first:
            del modules["torch"]


def _launcher(args: argparse.Namespace) -> Any:
    import pipeactor as pa

    kind = args.launcher or ("external" if args.coordinator else "local")
    takes = {"local": ["platform"], "external": ["coordinator"], "ray": ["platform", "resources"]}
    for name in ("coordinator", "platform", "resources"):
        if getattr(args, name) is not None and name not in takes[kind]:
            raise ValueError(f"--{name} does not apply to --launcher {kind}")
    if kind == "external":
        return pa.External(args.coordinator) if args.coordinator else pa.External()
    if kind == "ray":
        return pa.Ray(resources=args.resources, platform=args.platform)
    return pa.Local(platform=args.platform)


def _sizes(text: str) -> str | list[str]:
    return text.split(",") if "," in text else text


def _speeds(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def _resources(text: str) -> dict[str, float]:
    return {name: float(amount) for name, amount in (each.split("=") for each in text.split(","))}
