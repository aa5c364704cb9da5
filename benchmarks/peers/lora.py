"""Trains adapters for SmolLM2-135M on one pass over a file of Banking77, and saves them."""

import csv
import sys

import peft
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M"
NOT_SCORED = -100

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
examples = []
with open(sys.argv[1]) as file:
    for row in csv.DictReader(file):
        prompt = tokenizer.encode(f"{row['text']}\nIntent:")
        target = [*tokenizer.encode(f" {row['category']}"), tokenizer.eos_token_id]
        labels = [NOT_SCORED] * len(prompt) + target
        examples.append({"input_ids": prompt + target, "labels": labels})
arguments = transformers.TrainingArguments(
    sys.argv[2],
    per_device_train_batch_size=16,
    num_train_epochs=1,
    learning_rate=0.002,
    warmup_steps=10,
    logging_steps=10,
    train_sampling_strategy="group_by_length",
)
collator = transformers.DataCollatorForSeq2Seq(tokenizer)
transformers.Trainer(peft.get_peft_model(base, lora), arguments, collator, examples).train()
