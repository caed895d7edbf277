"""Write reference.json from `transformers`' own models. It needs torch.

Run it as `python -m tests.serving.record_reference`.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.serving import folders

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a café in Zürich", "東京", "git"]
STORY = "The pilots rowed from the bank to the island and wrote down what they saw there. "
NEW_TOKENS = 16


def open_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model, prompt, count=NEW_TOKENS):
    """It goes on past an end token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def of_tiny(variant):
    with tempfile.TemporaryDirectory() as scratch:
        model = open_model(folders.write(Path(scratch, "tiny"), variant))
        tokens = torch.tensor(folders.prompts()[0])
        scores = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        return {
            "logprobs": [round(each, 5) for each in scores[:, 0].tolist()],
            "greedy": [greedy(model, prompt) for prompt in folders.prompts()],
        }


def conversations(topic):
    system = {"role": "system", "content": "Be brief."}
    question = {"role": "user", "content": f"Tell me about {topic}."}
    answer = {"role": "assistant", "content": "Gladly. What would you like to know?"}
    yield [system, question]
    yield [question, answer, {"role": "user", "content": f"Is {topic} old? Say yes or no."}]
    yield [{"role": "user", "content": f"{STORY * 6}Go on, and mention {topic}."}]


def of_published(name, topics=TOPICS):
    model, tokenizer = open_model(name), transformers.AutoTokenizer.from_pretrained(name)
    cases = []
    for messages in (each for topic in topics for each in conversations(topic)):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        cases.append({"messages": messages, "tokens": tokens, "greedy": greedy(model, tokens)})
    return cases


def random_qwen3(folder, tokenizer):
    """A folder with the shape of Qwen3-0.6B, as `transformers` writes it."""
    config = transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        initializer_range=0.05,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    reference = {
        "source": f"transformers {transformers.__version__}, in float32",
        "tiny": {variant: of_tiny(variant) for variant in folders.VARIANTS},
        "published": {MODEL: of_published(MODEL)},
    }
    Path(__file__).with_name("reference.json").write_text(json.dumps(reference) + "\n")
