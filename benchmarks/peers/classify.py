"""Evaluates t5-small on SST-2, as the README's command does. It takes the file's path."""

import csv
import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME, WORDS = "google-t5/t5-small", {"0": "negative", "1": "positive"}

with open(sys.argv[1]) as file:
    rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
examples = [(tokenizer(f"sst2 sentence: {r['sentence']}"), WORDS[r["label"]]) for r in rows]
examples.sort(key=lambda example: len(example[0]["input_ids"]))
right = 0
for start in range(0, len(examples), 32):
    inputs, targets = zip(*examples[start : start + 32], strict=True)
    with torch.inference_mode():
        ids = model.generate(**tokenizer.pad(list(inputs), return_tensors="pt"), max_new_tokens=12)
    right += sum(map(str.__eq__, tokenizer.batch_decode(ids, skip_special_tokens=True), targets))
print(f"accuracy {100 * right / len(examples):.2f}")
