"""The peer for small tables: an instruction-tuned LM prompted with five examples."""

import torch
from corpora import Rows
from transformers import AutoModelForCausalLM, AutoTokenizer

PEER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "Describe the restaurant in one or two sentences. State every given fact and add no other."


@torch.inference_mode()
def prompted(examples: Rows, sources: list[str], batch_size: int = 16) -> list[str]:
    """Greedy answers to `sources`, after the examples as earlier turns of a chat."""
    tokenizer = AutoTokenizer.from_pretrained(PEER)
    model = AutoModelForCausalLM.from_pretrained(PEER, dtype=torch.float32)
    turns = [{"role": "system", "content": INSTRUCTION}]
    for row in examples:
        turns += [{"role": "user", "content": row["mr"]}, {"role": "assistant", "content": row["ref"]}]
    chats = [[*turns, {"role": "user", "content": source}] for source in sources]
    texts: list[str] = []
    for start in range(0, len(chats), batch_size):
        prompts = tokenizer.apply_chat_template(
            chats[start : start + batch_size], add_generation_prompt=True, tokenize=False
        )
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=80, do_sample=False)
        texts += tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.strip() for text in texts]
