"""Prints t5-small's BLEU. It takes files of English and German lines, a limit and an output."""

import json
import pathlib
import sys

import sacrebleu
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google-t5/t5-small"

english, german = (pathlib.Path(path).read_text().splitlines() for path in sys.argv[1:3])
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
inputs = [tokenizer(f"translate English to German: {line}") for line in english]
order = sorted(range(len(inputs)), key=lambda row: len(inputs[row]["input_ids"]))
by_row = {}
for start in range(0, len(order), 32):
    rows = order[start : start + 32]
    batch = tokenizer.pad([inputs[row] for row in rows], return_tensors="pt")
    with torch.inference_mode():
        ids = model.generate(**batch, max_new_tokens=int(sys.argv[3]))
    by_row.update(zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
predictions = [by_row[row] for row in range(len(inputs))]
lines = [json.dumps({"prediction": text}) + "\n" for text in predictions]
pathlib.Path(sys.argv[4]).write_text("".join(lines))
print(f"bleu {sacrebleu.corpus_bleu(predictions, [german], tokenize='intl').score:.2f}")
