"""Write llama_reference.json from Hugging Face's own Llama. It needs torch and transformers."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a café in Zürich", "prime numbers", "bread", "東京", "rain", "owls", "git"]
STORY = "The pilots rowed from the bank to the island and wrote down what they saw there. "
NEW_TOKENS = 16


def conversations(topic):
    """Prompts of one to four of the pieces in which the example reads them."""
    system = {"role": "system", "content": "Be brief."}
    question = {"role": "user", "content": f"Tell me about {topic}."}
    answer = {"role": "assistant", "content": "Gladly. What would you like to know?"}
    yield [system, question]
    yield [{"role": "user", "content": f"Write one line of a poem on {topic}."}]
    yield [question, answer, {"role": "user", "content": f"Is {topic} old? Say yes or no."}]
    yield [{"role": "user", "content": f"{STORY * 4}Go on, and mention {topic}."}]


def record(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = prompt.input_ids[0].tolist()
    written = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(tokens) :]
    text = tokenizer.decode(written, skip_special_tokens=True)
    return {"messages": messages, "tokens": tokens, "greedy": written.tolist(), "text": text}


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    cases = [record(model, tokenizer, each) for topic in TOPICS for each in conversations(topic)]
    source = f"{MODEL} as float32 in transformers {transformers.__version__}"
    reference = {"source": source, "new_tokens": NEW_TOKENS, "cases": cases}
    Path(__file__).with_name("llama_reference.json").write_text(json.dumps(reference) + "\n")
