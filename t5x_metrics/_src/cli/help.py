"""What `--help` shows below a command's flags: an example, and the macros."""

import textwrap

_EXAMPLES = {
    "train": r"""
t5x-metrics train --gin_file=finetune.gin --gin.MODEL_DIR=runs/a \
  --gin.INITIAL_CHECKPOINT_PATH=google-t5/t5-small --gin.EPOCHS=1 \
  --gin.TRAIN_FILE=train.csv --gin.EVAL_FILE=test.csv \
  --gin.INPUT_TEMPLATE='intent: {text}' --gin.TARGET_TEMPLATE='{category}'""",
    "eval": r"""
t5x-metrics eval --gin_file=eval.gin --gin.CHECKPOINT_PATH=runs/a@best \
  --gin.EVAL_FILE=test.csv --gin.EVAL_OUTPUT_DIR=runs/a-test \
  --gin.METRICS='["accuracy", "f1"]'""",
    "infer": r"""
t5x-metrics infer --gin_file=infer.gin --gin.CHECKPOINT_PATH=runs/a \
  --gin.INFER_FILE=questions.txt --gin.INFER_OUTPUT_DIR=runs/answers""",
    "score": r"""
t5x-metrics score --gin_file=score.gin --gin.EVAL_FILE=answers.jsonl \
  --gin.PREDICTION_TEMPLATE='{answer}' --gin.TARGET_TEMPLATE='{gold}' \
  --gin.METRICS='["squad"]' --gin.EVAL_OUTPUT_DIR=runs/answers""",
    "export": """
t5x-metrics export runs/a@best --output my-model""",
    "compare": """
t5x-metrics compare runs/a runs/b
t5x-metrics compare runs/a1 runs/a2 runs/a3 --vs runs/b1 runs/b2 runs/b3""",
    "report": """
t5x-metrics report runs/a runs/b --output report.html""",
}

_FILES = "INPUT_TEMPLATE TARGET_TEMPLATE LABELS COLUMNS RECORDS ENCODING"
_MEASURING = "METRICS EXTRACT SLICE_BY CLUSTER_BY ID_COLUMN"
_PROMPTS = "CHAT MESSAGES TARGET_SEPARATOR NUM_SHOTS SHOTS_FILE VOCABULARY"
_TASKS = "CHOICES RIGHT_CHOICE OBJECTIVE EVAL_TASKS EVAL_BATCHES"
_OF_A_MODEL = {
    "files": _FILES,
    "prompts": _PROMPTS,
    "seqio": "MIXTURE_OR_TASK_NAME MIXTURE_OR_TASK_MODULE EVAL_SPLIT USE_CACHED_TASKS",
    "sizes": "BATCH_SIZE TASK_FEATURE_LENGTHS CUT_INPUTS EVAL_STEPS",
    "decoding": "MAX_DECODE_LENGTH STOP BEAM_SIZE LENGTH_PENALTY TEMPERATURE TOP_K TOP_P "
    "REPETITION_PENALTY GENERATION_CONFIG",
    "model": "MODEL ACTIVATION_DTYPE FLOAT32_PRODUCTS NUM_PARTITIONS RANDOM_SEED",
}
_MACROS = {
    "train": {
        "required": "MODEL_DIR; TRAIN_STEPS or EPOCHS; TRAIN_FILE, a seqio task or TRAIN_BATCHES",
        "start": "INITIAL_CHECKPOINT_PATH NEW_PARAMETERS",
        "optimiser": "LEARNING_RATE LR_SCHEDULE WARMUP_STEPS WEIGHT_DECAY EMA_DECAY TRAINABLE",
        "loss": "DROPOUT_RATE LABEL_SMOOTHING Z_LOSS LOSS_NORMALIZING_FACTOR",
        "LoRA": "LORA_RANK LORA_ALPHA LORA_TARGETS LORA_BASE_DTYPE",
        "memory": "NUM_MICROBATCHES REMAT PACK",
        "periods": "STATS_PERIOD EVAL_PERIOD CHECKPOINT_PERIOD",
        "metrics": f"EVAL_FILE {_MEASURING}",
        "tasks": _TASKS,
    }
    | _OF_A_MODEL,
    "eval": {
        "required": "CHECKPOINT_PATH; EVAL_OUTPUT_DIR; EVAL_FILE or a seqio task",
        "metrics": f"{_MEASURING} CHECKPOINT_MODE",
        "tasks": _TASKS,
    }
    | _OF_A_MODEL,
    "infer": {"required": "CHECKPOINT_PATH; INFER_OUTPUT_DIR; INFER_FILE or a seqio task"}
    | _OF_A_MODEL,
    "score": {
        "required": "EVAL_FILE; EVAL_OUTPUT_DIR",
        "files": f"PREDICTION_TEMPLATE {_FILES}",
        "metrics": _MEASURING,
    },
}


def epilog(command: str) -> str:
    lines = [f"example:{textwrap.indent(_EXAMPLES[command], '  ')}"]
    if command in _MACROS:
        lines += ["", "macros, each set as --gin.NAME=value after the files and --gin_bindings:"]
        lines += [
            textwrap.fill(names, 80, initial_indent=f"  {group:<11}", subsequent_indent=" " * 13)
            for group, names in _MACROS[command].items()
        ]
        lines += ["", "docs/configuration.md has their meanings and defaults."]
    return "\n".join(lines)
