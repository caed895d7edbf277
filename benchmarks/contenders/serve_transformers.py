"""The batched `generate` of Hugging Face's transformers, on PyTorch, in float32."""

import os

import torch
import transformers
from llama_checkpoint import Checkpoint

from benchmarks import serving
from benchmarks.machine import visible_gpus
from benchmarks.measure import Result, Settings, main
from benchmarks.serving import Reply


class Streamer:
    """What `generate` calls with the prompts, and then with each step's tokens."""

    def __init__(self, rows: int) -> None:
        self.replies = [Reply() for _ in range(rows)]

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:
            for reply, token in zip(self.replies, tokens.tolist(), strict=True):
                reply.add(token)

    def end(self) -> None:
        pass


@torch.inference_mode()
def serve(model: transformers.PreTrainedModel, prompts: list[list[int]], count: int) -> list[Reply]:
    streamer, longest = Streamer(len(prompts)), max(map(len, prompts))
    padded = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=model.device)
    model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=count,
        streamer=streamer,
    )
    return streamer.replies


def run(settings: Settings) -> Result:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    checkpoint = Checkpoint.find(settings.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32
    )
    model.to("cuda" if visible_gpus() else "cpu")
    model.generation_config = transformers.GenerationConfig()  # greedy, and with no end token
    model.config.eos_token_id = None
    tokenizer, runs = checkpoint.load_tokenizer(), {}
    for clients in settings.clients:
        waves = serving.waves(tokenizer, clients)
        serve(model, waves[0], 2)
        runs[clients] = [
            [reply for wave in waves for reply in serve(model, wave, settings.count)]
            for _ in serving.turns(settings)
        ]
    return serving.result(runs)


if __name__ == "__main__":
    main(run)
