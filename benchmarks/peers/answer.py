"""Answers the questions of one JSONL file with SmolLM2-135M-Instruct, and writes another."""

import json
import pathlib
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
rows = [json.loads(line) for line in pathlib.Path(sys.argv[1]).read_text().splitlines()]
chats = [[{"role": "user", "content": row["question"]}] for row in rows]
prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
order = sorted(range(len(rows)), key=lambda number: len(prompts[number]["input_ids"]))
for start in range(0, len(order), 32):
    numbers = order[start : start + 32]
    batch = tokenizer.pad([prompts[number] for number in numbers], return_tensors="pt")
    with torch.inference_mode():
        ids = model.generate(**batch, max_new_tokens=64)[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    for number, text in zip(numbers, texts, strict=True):
        rows[number]["prediction"] = text
pathlib.Path(sys.argv[2]).write_text("".join(json.dumps(row) + "\n" for row in rows))
