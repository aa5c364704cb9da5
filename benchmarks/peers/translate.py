"""Prints t5-small's BLEU. It takes a file of English lines, one of German, and a length limit."""

import pathlib
import sys

import sacrebleu
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google-t5/t5-small"

english, german = (pathlib.Path(path).read_text().splitlines() for path in sys.argv[1:3])
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
inputs = [tokenizer(f"translate English to German: {line}") for line in english]
examples = sorted(zip(inputs, german, strict=True), key=lambda pair: len(pair[0]["input_ids"]))
predictions = []
for start in range(0, len(examples), 32):
    batch = tokenizer.pad([pair[0] for pair in examples[start : start + 32]], return_tensors="pt")
    with torch.inference_mode():
        ids = model.generate(**batch, max_new_tokens=int(sys.argv[3]))
    predictions += tokenizer.batch_decode(ids, skip_special_tokens=True)
targets = [target for _, target in examples]
print(f"bleu {sacrebleu.corpus_bleu(predictions, [targets], tokenize='intl').score:.2f}")
