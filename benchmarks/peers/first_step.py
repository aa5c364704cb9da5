"""Takes one step of fine-tuning t5-small on a file of Banking77, and prints its loss."""

import csv
import sys

import transformers

NAME = "google-t5/t5-small"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
with open(sys.argv[1]) as file:
    rows = list(csv.DictReader(file))
texts, targets = [f"intent: {row['text']}" for row in rows], [row["category"] for row in rows]
encoded = tokenizer(texts, text_target=targets)
examples = [{name: ids[number] for name, ids in encoded.items()} for number in range(len(rows))]
arguments = transformers.TrainingArguments(
    sys.argv[2], per_device_train_batch_size=32, max_steps=1, logging_steps=1, save_strategy="no"
)
collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
transformers.Trainer(model, arguments, collator, examples).train()
