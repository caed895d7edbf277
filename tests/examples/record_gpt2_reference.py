"""Write gpt2_reference.json from Hugging Face's own GPT-2. It needs torch and transformers."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "distilbert/distilgpt2"
# Shorter than, exactly, and longer than one of the pieces in which the example reads a prompt.
PROMPTS = [
    "Hello",
    "The first pilot rowed from the bank to the island, and the second pilot",
    "In the evening the pilots laid out all the notes of the day and added them up. Then each of"
    " them changed one small thing, for a boat that is changed too much in one night will",
]
NEW_TOKENS = 8
STRIDE = 2500


def record(model, tokenizer, prompt):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    logits = model(tokens).logits[0, -1]
    written = model.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    return {
        "prompt": prompt,
        "tokens": tokens[0].tolist(),
        "logits": [round(value, 5) for value in logits[::STRIDE].tolist()],
        "greedy": written[tokens.shape[1] :].tolist(),
        "text": tokenizer.decode(written),
    }


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with torch.no_grad():
        cases = [record(model, tokenizer, prompt) for prompt in PROMPTS]
    source = f"{MODEL} in transformers {transformers.__version__}"
    reference = {"source": source, "stride": STRIDE, "cases": cases}
    Path(__file__).with_name("gpt2_reference.json").write_text(json.dumps(reference) + "\n")
