"""What a run keeps for its later evaluations: its chats' settings, and its training inputs."""

import json
import shutil

import pytest

import t5x_metrics as tm
from t5x_metrics._src.data.encoders import Chat
from t5x_metrics._src.data.files.pairs import Pair, PairReader
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.models.checkpoints import open_vocabulary
from tests import tiny_decoder, toy
from tests.jobs.test_jobs import flags
from tests.peers import import_peer

# As Qwen 3's, it can close the thoughts in the prompt.
SWITCHABLE = tiny_decoder.CHATML + (
    "{% if add_generation_prompt and enable_thinking is false %}{{ '<think></think>' }}{% endif %}"
)
CHAT = {
    "chat": True,
    "system_prompt": "Be {brief}.",
    "chat_template_args": {"enable_thinking": False},
}
PROMPT = (
    "<|im_start|>system\nBe {brief}.<|im_end|>\n<|im_start|>user\nthe hat?<|im_end|>\n"
    "<|im_start|>assistant\n<think></think>"
)
TRAIN = [{"text": "the cat", "label": "red"}, {"text": "caf\xe9 au lait", "label": "hat"}]
TEST = [
    {"text": "the hat", "label": "red"},
    {"text": " The  CAT", "label": "hat"},
    {"text": "the cat.", "label": "red"},
    {"text": "cafe\u0301 au lait", "label": "hat"},
]
SMALL = {"batch_size": 4, "max_decode_length": 4}


def length(row):
    return len(row["columns"]["text"])


def marks(task):
    return [row.get("in_training", False) for row in task.rows()]


def prompt(model, **settings):
    results = tm.evaluate(model, tm.TextTask(TEST[:1], **settings), partitioner=toy.mesh(), **SMALL)
    return next(results["data"].rows())["input"]["inputs"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_decoder.write_checkpoint(tmp_path_factory.mktemp("base"), chat_template=SWITCHABLE)


def train(base, folder, file, steps):
    task = tm.TextTask(file, input_template="{text}?", target_template="{label}", **CHAT)
    tasks = [tm.TextTask(TEST), tm.TextTask(TEST, "free", target_template=None, metrics=[length])]
    return tm.finetune(
        base, task, folder, tasks, train_steps=steps, partitioner=toy.mesh(), **SMALL
    )


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remembered")
    file = folder / "train.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in TRAIN))
    train(base, folder / "run", file, 1)
    file.unlink()
    return folder / "run"


@pytest.mark.slow
def test_a_run_and_its_export_remember_the_system_prompt_and_the_arguments(
    base, run, command, tmp_path
):
    expected = open_vocabulary(base).encode(PROMPT)

    assert next(tm.Results.open(run)["data"].rows())["input"]["inputs"] == expected
    command("export", run, "--output", tmp_path / "exported")
    assert prompt(tmp_path / "exported") == expected
    assert not list((tmp_path / "exported").rglob("trained_inputs*"))


@pytest.mark.thorough
def test_a_task_and_a_loaded_model_may_turn_them_off(base, run):
    without = PROMPT[PROMPT.index("<|im_start|>user") :]
    assert prompt(run, system_prompt="") == open_vocabulary(base).encode(without)
    assert prompt(run, chat=False) == open_vocabulary(base).encode("the hat?")

    def score(**settings):
        return tm.models.load(run, partitioner=toy.mesh(), **settings).score(["the hat"], ["red"])

    by_hand = {"chat": False, "target_separator": "", "input_template": "{inputs}"}
    loaded = tm.models.load(run, partitioner=toy.mesh(), **by_hand)
    assert score() == pytest.approx(loaded.score([PROMPT], ["red"]), rel=1e-6)
    assert score() != pytest.approx(score(chat_template_args={}), rel=1e-4)


@pytest.mark.slow
def test_examples_of_the_training_file_are_marked_then_and_later(run, command, tmp_path):
    during = tm.Results.open(run)
    assert marks(during["data"]) == marks(during["free"]) == [False, True, False, True]
    assert during["free"]["length"].value == sum(len(row["text"]) for row in TEST) / 4
    assert during["free"].slices["in_training=false"]["length"].value == 7.5
    assert all(
        "target" not in row and "text" not in row["columns"] for row in during["free"].rows()
    )
    assert [path.name for path in (run / "training_eval").iterdir()] == ["data"]

    # The training file is gone, and this one has another template and shots.
    file = tmp_path / "dev.jsonl"
    file.write_text("".join(json.dumps({"q": x["text"], "a": "red"}) + "\n" for x in TEST))
    texts = {"input_template": "Q: {q}", "target_template": "{a}", "chat": False, "num_shots": 1}
    places = {"checkpoint_path": run, "eval_file": file, "eval_output_dir": tmp_path / "out"}
    printed = command(*flags("eval", **places, **texts, **SMALL))
    assert marks(tm.Results.open(tmp_path / "out")["dev"]) == [False, True, False, True]
    assert "examples_in_training" in printed


@pytest.mark.thorough
def test_a_run_that_goes_on_with_other_rows_has_been_trained_on_both(base, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    longer = train(base, copy, [{"text": "the hat", "label": "red"}], 2)
    assert marks(longer["data"]) == [True, True, False, True]


def test_an_input_is_the_datas_own_text():
    def key(row, *templates, **options):
        reader = PairReader(*templates, **options)
        (pair,) = reader.read(reader.open(tm.TextTask([row]).data))
        return pair.input_key

    row = {"a": "one", "b": "two", "c": "three"}
    chat = {"turns": [{"role": "system", "content": "Hi."}, {"role": "user", "content": "One"}]}
    assert key(row, "{a} and {b}", "{c}") == key(row, "{b}: {a}", None) != key(row, "{a}", "{c}")
    assert key(row, "{a}", "{c}") == key(chat, "", None, messages="turns") == key(row, "", "{a}")
    # Runs store these, so they may never change.
    assert key(row, "{a}", "{c}") == -3957126355335908812


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        None,
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", marks=[pytest.mark.online, pytest.mark.thorough]
        ),
    ],
)
def test_the_prompt_is_that_of_transformers(base, name):
    theirs = import_peer("transformers").AutoTokenizer.from_pretrained(name or base)
    arguments = {} if name else CHAT["chat_template_args"]
    ours = Chat(open_vocabulary(name or base), "Be brief.", arguments)
    given, own = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    turns = [{"role": role, "content": "the hat"} for role in ("user", "assistant", "user")]
    for chat, expected in [(turns, [given, *turns]), ([own, *turns], [own, *turns])]:
        (encoded,) = ours.encode([Pair("", "red", Place(0, 1), messages=tuple(chat))])
        prompt = theirs.apply_chat_template(expected, add_generation_prompt=True, **arguments)
        assert encoded.inputs == prompt["input_ids"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"system_prompt": "Hi."}, "`system_prompt` is for chats, and would do nothing"),
        ({"chat_template_args": {"enable_thinking": 0}}, "`chat_template_args` is for chats"),
        ({"chat": True, "chat_template_args": {"thinking": 0}}, "mean 'enable_thinking'"),
        ({"chat": True, "chat_template_args": {"messages": []}}, "which is no argument"),
        ({"chat": True, "chat_template_args": {"enable_thinking": len}}, "must hold plain values"),
        ({"messages": "turns", "system_prompt": "Hi."}, "has a system turn of its own"),
    ],
)
def test_a_setting_of_chats_that_would_do_nothing_is_refused(base, settings, message):
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
    with pytest.raises(ValueError, match=message):
        tm.evaluate(
            base, tm.TextTask([{"inputs": "a", "targets": "b", "turns": turns}], **settings)
        )


def test_a_template_that_drops_a_system_turn_is_refused(tmp_path):
    template = tiny_decoder.CHATML.replace("in messages", "in messages if message.role != 'system'")
    folder = tiny_decoder.write_checkpoint(tmp_path, chat_template=template)
    with pytest.raises(ValueError, match="takes no system turn"):
        Chat(open_vocabulary(folder), "Hi.")


def test_training_needs_targets(base, tmp_path):
    task = tm.TextTask(TRAIN, input_template="{text}", target_template=None)
    with pytest.raises(ValueError, match="Training needs targets"):
        tm.finetune(base, task, tmp_path, train_steps=1)
