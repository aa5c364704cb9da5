"""YAML tasks over local files, and what lm-eval's own back end makes of them."""

import json

import numpy as np
import pytest

from tests.peers import import_peer


def metric(name, aggregation="mean", higher=True, **options):
    return {"metric": name, "aggregation": aggregation, "higher_is_better": higher, **options}


def regex(name, pattern, **options):
    steps = [{"function": "regex", "regex_pattern": pattern, **options}, {"function": "take_first"}]
    return {"name": name, "filter": steps}


CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [metric("acc"), metric("acc_norm")],
}
LAST_WORD = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": " {{word}}",
    "metric_list": [metric("perplexity", "perplexity", False), metric("acc")],
}
# As in WinoGrande, the contexts differ and the continuation is the same.
CONTEXTS = CHOICES | {
    "doc_to_text": "gold",
    "doc_to_choice": "options",
    "doc_to_target": "{{rest}}",
    "metric_list": [metric("acc"), metric("f1", "f1"), metric("mcc", "matthews_corrcoef")],
}
DOCUMENTS = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "{{text}}",
    "metric_list": [
        metric("word_perplexity", "weighted_perplexity", False),
        metric("bits_per_byte", "bits_per_byte", False),
    ],
}
ANSWERS = {
    "output_type": "generate_until",
    "fewshot_split": "train",
    "num_fewshot": 2,
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "{{answer}}",
    "metric_list": [metric("exact_match", regexes_to_ignore=[",", "(?s).*#### "])],
    "filter_list": [regex("strict", "#### (-?[0-9.,]+)"), regex("last", "[0-9]+", group_select=-1)],
}


def write_yaml(folder, name, config):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.yaml").write_text(json.dumps(config))


def write_task(folder, name, rows, config, shots=()):
    files = {"test": rows, "train": shots} if shots else {"test": rows}
    paths = {split: str(folder / f"{name}.{split}.jsonl") for split in files}
    data = {"dataset_path": "json", "test_split": "test"}
    data["dataset_kwargs"] = {"data_files": paths, "cache_dir": str(folder / "cache")}
    write_yaml(folder, name, {"task": name, **data, **config})
    for split, own in files.items():
        with open(paths[split], "w") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in own)


def run_lm_eval(checkpoint, folder, names, **options):
    """Each name on its own seeds, as a command for each would have it."""
    import_peer("torch")
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(
        str(checkpoint),
        dtype="float32",
        device="cpu",
        chat_template_args=options.pop("chat_template_args", None),
    )
    model.get_model_info = dict  # It would ask the hub about the folder.
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip.
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        return lm_eval.simple_evaluate(
            model, tasks=names, task_manager=manager, bootstrap_iters=0, **options
        )


def assert_as_in_lm_eval(ours, theirs, tolerance=2e-3, spelt=str):
    """Every request's answer, every row's metrics, and every value."""
    assert set(ours) == {name for name, values in theirs["results"].items() if len(values) > 2}
    for task, samples in theirs["samples"].items():
        rows = {row["doc_id"]: row for row in ours[task].rows()}
        assert rows.keys() == {sample["doc_id"] for sample in samples}
        for sample in samples:
            row, answers = rows[sample["doc_id"]], [each[0] for each in sample["resps"]]
            assert row["record_digest"] == sample["doc_hash"]
            assert row["input"]["inputs_pretokenized"] == sample["arguments"][0][0]
            if isinstance(answers[0], str):
                assert spelt(row["output"]) == spelt(*answers), (row["output"], answers)
            else:
                scores = [each if isinstance(each, float) else each[0] for each in answers]
                own = row.get("choice_scores") or [row["score"]]
                assert own == pytest.approx(scores[: len(own)], abs=tolerance, rel=1e-5)
            for name in sample["metrics"]:
                item = row["metrics"][f"{name},{sample['filter']}".removesuffix(",none")]
                if np.asarray(item).dtype.kind == "U":
                    assert item == list(sample[name])
                else:
                    assert item == pytest.approx(sample[name], abs=tolerance, rel=1e-5), task
    for task in ours:
        expected = {
            key.removesuffix(",none"): value
            for key, value in theirs["results"][task].items()
            if "," in key and "_stderr," not in key
        }
        found = {tag: ours[task][tag].value for tag in expected}
        assert expected
        assert found == pytest.approx(expected, rel=tolerance)
