import functools
import os

import pytest

from t5x_metrics._src.interop.gin.files import flag_to_binding

OWN, DEMO = "--gin_file=examples/own_model.gin", "--gin_file=demo.gin"
with_seqio = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([OWN, "--gin.TRAIN_STEP=5"], "Did you mean TRAIN_STEPS?"),
        ([OWN, "--gin.Trainer.num_microbatch=2"], "Did you mean num_microbatches?"),
        ([OWN, "--gin.training.Trainr.seed=2"], "Trainr"),
        ([OWN, "--gin.Trainr.seed=2"], "`Trainr.seed = 2` names Trainr"),
        ([OWN, "--gin.MODEL=own_model.Classifier()"], "--gin.MODEL='@own_model.Classifier()'"),
        ([OWN, "--gin_bindings=MODEL = own_model.Classifier()"], "needs an `@`"),
        ([OWN, "--gin.MODEL=@own_model.Classifier"], "`@Classifier()`"),
        ([OWN, "--gin.Trainer.optimizer=optax.sgd"], "like `@optax.adamw`"),
        ([OWN, "--gin.TRAIN_STEPS=many"], "TRAIN_STEPS must be a whole number"),
        ([OWN, "--gin.STATS_PERIOD=0"], "error: STATS_PERIOD must be a whole number of at least"),
        ([OWN, "--gin.BATCH_SIZE=12"], "batch of 12 does not split into 2 microbatch(es) over 4"),
        ([OWN, "--gin.NUM_PARTITIONS=3"], "do not divide the 4 device(s). Set NUM_PARTITIONS to"),
        ([OWN, "--gin.TRAIN_FILE=a.csv"], "are both set"),
        ([OWN, "--gin.train.eval_batches={}"], "has no effect. Set EVAL_BATCHES"),
        ([OWN, "--gin.Trainer.model=None"], "has no effect. Set MODEL"),
        ([OWN, "--gin.LORA_RANK=8"], "LORA_RANK is a setting of the built-in models"),
        ([OWN, "--gin.CHECKPOINT_PATH=a"], "`train` starts from INITIAL_CHECKPOINT_PATH"),
        (
            [OWN, "--gin.Trainer.learning_rate=0.1", "--gin.LEARNING_RATE=0.5"],
            "LEARNING_RATE would have no effect",
        ),
        ([OWN, r"--gin.INPUT_TEMPLATE={q}\nA:"], "which a shell passes on as two characters"),
        ([OWN, "--gin.PACK=no"], "PACK must be True or False"),
        ([OWN, "--gin.METRICS=['bleu']"], "METRICS applies to TRAIN_FILE"),
        ([OWN, "--gin.Trainer.max_grad_norm=0"], "would zero every gradient"),
        (["--gin_file=examples/absent.gin"], "no gin file examples/absent.gin"),
        ([OWN, "--process_count=2"], "Give all of --coordinator_address"),
        (
            [
                OWN,
                "--gin.train.actions={'TRAIN_EVAL': [@training.TerminateOnNanAction()]}",
                "--gin.TerminateOnNanAction.task=validation",
                "--gin.TerminateOnNanAction.metric=acuracy",
            ],
            "The metrics are: accuracy, classes/accuracy",
        ),
        (["--gin_file=finetune.gin"], "INITIAL_CHECKPOINT_PATH, TRAIN_STEPS must be set"),
        (["--gin_file=train.gin"], "MODEL, TRAIN_STEPS must be set"),
        (["--gin_file=dmeo.gin"], "no gin file dmeo.gin"),
        (["--gin_file=eval.gin"], "Add --gin_file=train.gin"),
        with_seqio([DEMO, "--gin.MIXTURE_OR_TASK_MODULE=absent"], "--gin_search_paths"),
        with_seqio([DEMO, "--gin.EVAL_SPLIT=test"], "has no split 'test'"),
        (
            [
                "--gin_file=finetune.gin",
                "--gin.INITIAL_CHECKPOINT_PATH=./no/run",
                "--gin.TRAIN_STEPS=1",
                "--gin.TRAIN_FILE=a.csv",
            ],
            "'./no/run' is no folder here",
        ),
    ],
)
def test_a_mistake_gets_a_few_lines_and_writes_nothing(command, tmp_path, flags, message):
    printed = command("train", *flags, f"--gin.MODEL_DIR={tmp_path}/run", status=1)
    assert message in printed
    assert "Traceback" not in printed
    assert len(printed.splitlines()) <= 6
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'demo.gin'\nMODEL = models.T5Model()\n", "train.gin, line 2"),
        ("include 'finetune.gin'\nMODEL = 1\nBEAM_SIZE = 4\n", "MODEL is your own"),
        ("include 'demo.gin'\nLEARNING_RAT = 1.0\n", "Did you mean LEARNING_RATE?"),
    ],
)
def test_mistakes_in_a_file_that_shadows_a_shipped_one(command, tmp_path, text, message):
    (tmp_path / "train.gin").write_text(text)
    assert message in command("train", f"--gin_file={tmp_path}/train.gin", status=1)


def test_an_error_in_the_users_code_points_at_it_and_a_traceback_can_be_had(command, tmp_path):
    flags = ["train", OWN, f"--gin.MODEL_DIR={tmp_path}", "--gin.train_batches.seed=-1"]
    assert "own_model.py, line" in command(*flags, status=1)
    assert "Traceback" in command(*flags, "--traceback", status=1)


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [
        ("MODEL_DIR", "runs/a", "'runs/a'"),
        ("MODEL_DIR", '"runs/a"', "'runs/a'"),
        ("EVAL_FILE", "~/a.csv", repr(os.path.expanduser("~/a.csv"))),
        ("MODEL_DIR", "2024", "'2024'"),
        ("TARGET_TEMPLATE", "{0}", "'{0}'"),
        ("INPUT_TEMPLATE", "[x] it's {a}", '"[x] it\'s {a}"'),
        ("INPUT_TEMPLATE", '"{a}" "{b}"', repr('"{a}" "{b}"')),
        ("INPUT_TEMPLATE", "@user {a}", "'@user {a}'"),
        ("INPUT_TEMPLATE", r"'{a}\n\\nabla'", repr("{a}\n\\nabla")),
        ("EXTRACT", r"A: ([^\n]*)", repr(r"A: ([^\n]*)")),
        ("EVAL_FILE", "None", "None"),
        ("TRAINABLE", "(encoder|head)", "'(encoder|head)'"),
        ("SLICE_BY", "topic", "'topic'"),
        ("SLICE_BY", "('a', 'b')", "['a', 'b']"),
        ("TARGET_TEMPLATE", "{0}, {1}", "'{0}, {1}'"),
        ("LEARNING_RATE", "1e-3", "1e-3"),
        ("PACK", "false", "False"),
        ("METRICS", "[@my.metric]", "[@my.metric]"),
    ],
)
def test_flag_values_need_no_inner_quotes(name, value, parsed):
    assert flag_to_binding(name, value) == f"{name} = {parsed}"


def test_a_config_of_the_users_own_is_never_overwritten(command, tmp_path):
    text = "include 'examples/own_model.gin'\nNOTE = 'mine'\n"
    (tmp_path / "config.gin").write_text(text)
    flags = [f"--gin_file={tmp_path}/config.gin", "--gin_search_paths=examples"]
    printed = command("train", *flags, f"--gin.MODEL_DIR={tmp_path}", status=1)
    assert "NOTE is set, but nothing in this config uses it" in printed
    assert "holds `config.gin`" in printed
    assert (tmp_path / "config.gin").read_text() == text
