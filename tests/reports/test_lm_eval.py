"""lm-eval's folders as runs. lm-eval itself writes them, with its `dummy` model."""

import json
import re
import shutil
import sys

import pytest
import scipy.stats

import t5x_metrics as tm
from t5x_metrics.reports import compare, table, write_report
from tests.processes import ROOT

pytestmark = pytest.mark.slow
FUNCTIONS = """
import datasets, random

def documents(size, **_):
    rows = [
        {"text": f"Is {i} of {size} é?", "choices": ["no", "yes"], "gold": int(i % 3 > 0)}
        | {"word": "lol" if i % 4 else "LOL" if i % 8 else "sad"}
        for i in range(size)
    ]
    return {"test": datasets.Dataset.from_list(rows)}

def rules(doc, results):
    return {"kept": [random.random() < 0.5 for _ in range(1 + doc["gold"])], "top": random.random()}

def pooled(items):
    return sum(map(sum, items)) / sum(map(len, items))

def largest(items):
    return max(items)
"""
TASK = """
task: {name}
custom_dataset: !function own.documents
dataset_kwargs: {{size: {size}}}
test_split: test
doc_to_text: text
"""
CHOICE = "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: gold\n"
TASKS = {
    ("small", 12): CHOICE + "metric_list: [{metric: acc}, {metric: acc_norm}]",
    ("large", 40): CHOICE
    + "metric_list: [{metric: acc}, {metric: acc_norm}, {metric: f1}, {metric: mcc}]",
    ("last-word", 20): "output_type: loglikelihood\ndoc_to_target: word\n"
    "metric_list: [{metric: perplexity}]",
    ("rolling", 20): "output_type: loglikelihood_rolling\ndoc_to_target: text",
    ("written", 20): """doc_to_target: word
metric_list: [{metric: exact_match}]
filter_list:
  - {name: as-is, filter: [{function: take_first}]}
  - {name: loud, filter: [{function: uppercase}, {function: take_first}]}""",
    ("ruled", 20): """doc_to_target: word
process_results: !function own.rules
metric_list:
  - {metric: kept, aggregation: !function own.pooled , higher_is_better: true}
  - {metric: top, aggregation: !function own.largest , higher_is_better: false}""",
}
GROUP = """
group: both
task: [small, large]
aggregate_metric_list:
  - {metric: acc, weight_by_size: true}
  - {metric: acc_norm, weight_by_size: false}
"""
ALL = ["both", "last-word", "rolling", "written", "ruled"]


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "own.py").write_text(FUNCTIONS)
    (folder / "both.yaml").write_text(GROUP)
    for (name, size), text in TASKS.items():
        (folder / f"{name}.yaml").write_text(TASK.format(name=name, size=size) + text)
    return folder


@pytest.fixture(scope="module")
def lm_eval(task_folder):
    """Does what its command does."""
    evaluator = pytest.importorskip("lm_eval.evaluator", reason="needs the extra `benchmarks`")
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(task_folder), include_defaults=False)

    def run(output, model, tasks, seed=0, log_samples=True, **options):
        tracker = EvaluationTracker(output_path=str(output))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(evaluator, "add_env_info", lambda results: None)  # It takes seconds.
            patch.setenv("DISABLE_MULTIPROC", "1")  # A fork after JAX has started may hang.
            results = evaluator.simple_evaluate(
                "dummy",
                f"pretrained={model}",
                tasks,
                task_manager=manager,
                evaluation_tracker=tracker,
                log_samples=log_samples,
                random_seed=seed,
                torch_random_seed=None,
                bootstrap_iters=0 if log_samples else 2,
                **options,
            )
        samples = results.pop("samples", None)
        tracker.save_results_aggregated(results, samples)
        for task in samples or ():
            tracker.save_results_samples(task, samples[task])
        return output

    return run


@pytest.fixture(scope="module")
def output(lm_eval, tmp_path_factory):
    folder = tmp_path_factory.mktemp("output")
    for seed, model in enumerate(["org/a", "org/b"]):
        lm_eval(folder, model, ALL, seed)
    return folder


def results_in(folder):
    (path,) = folder.rglob("results_*.json")
    return json.loads(path.read_text())


def samples_in(folder, task):
    (path,) = folder.glob(f"samples_{task}_*.jsonl")
    return list(map(json.loads, path.read_text().splitlines()))


def by_name(comparison):
    return {(each["task"], each["metric"]): each for each in comparison["results"]}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_values_are_its_own_and_nothing_is_written_or_imported(output, monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.partition(".")[0] == "lm_eval"]:
        monkeypatch.setitem(sys.modules, name, None)
    before = files_in(output)
    expected = {
        (model, task, key.removesuffix(",none")): value
        for model in ("org/a", "org/b")
        for task, values in results_in(output / model.replace("/", "__"))["results"].items()
        for key, value in values.items()
        if "," in key and "_stderr" not in key
    }
    entries = table(output)
    assert {(x["run"], x["task"], x["metric"]): x["value"] for x in entries} == expected
    assert {x["metric"] for x in entries if x["low"] is None} == {"top"}
    lower = {"perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte", "top"}
    assert {x["metric"] for x in entries if x["better"] != "higher"} == lower
    assert entries.notes == []

    written = tm.Results.open(output / "org__a")["written"]
    assert [written[f"exact_match,{name}"].value for name in ("as-is", "loud")] == [0.75, 0.1]
    assert [row["target"] for row in written.wrong_rows()] == ["sad", "LOL"] * 2 + ["sad"]
    write_report([output / "org__a", output / "org__b"], tmp_path / "report.html")
    assert "Is 3 of 40 é?" in (tmp_path / "report.html").read_text()
    assert files_in(output) == before


def test_tasks_and_groups_are_paired_by_document(output, tmp_path):
    shuffled = shutil.copytree(output / "org__b", tmp_path / "b")
    for path in shuffled.glob("samples_*"):  # As from several processes, and numbered otherwise.
        samples = map(json.loads, path.read_text().splitlines())
        lines = [json.dumps(each | {"doc_id": 99 - each["doc_id"]}) for each in samples]
        path.write_text("\n".join(sorted(lines)) + "\n")
    results = by_name(compare(output / "org__a", shuffled))
    assert [key for key, each in results.items() if each["p_value"] is None] == [("ruled", "top")]
    for task, leaves in [("large", ["large"]), ("both", ["small", "large"])]:
        a, b = (
            [each["acc"] for leaf in leaves for each in samples_in(output / model, leaf)]
            for model in ("org__a", "org__b")
        )
        changes = [y - x for x, y in zip(a, b, strict=True) if x != y]
        expected = scipy.stats.binomtest(changes.count(1), len(changes)).pvalue
        assert results[task, "acc"]["p_value"] == pytest.approx(expected)
    values = (results_in(output / model)["results"]["both"] for model in ("org__a", "org__b"))
    unweighted = results["both", "acc_norm"]
    assert [unweighted[side] for side in "ab"] == pytest.approx(
        [x["acc_norm,none"] for x in values]
    )


def test_a_run_of_ours_pairs_with_it(output, task_folder):
    model = ROOT / "tests/fixtures/tiny-llama"
    ours = tm.evaluate(model, benchmarks=["both"], benchmark_path=task_folder)
    comparison = compare(output / "org__a", ours, tasks=list(ours))
    assert comparison["notes"] == []
    assert [each["p_value"] is not None for each in comparison["results"]] == [True] * 8


def test_several_models_are_never_taken_for_one(lm_eval, output, tmp_path):
    with pytest.raises(ValueError, match=r"2 models(.|\n)*org__a\n.*org__b"):
        tm.Results.open(output)
    for revision in (1, 2):  # These share a folder.
        lm_eval(tmp_path, f"org/a,revision={revision},token=secret", ["small"], revision)
    first, second = sorted(tmp_path.glob("*/results_*"))
    with pytest.raises(ValueError, match="2 models") as refusal:
        compare(tmp_path, output / "org__a")
    assert {entry["run"] for entry in table(tmp_path)} == {str(first), str(second)}
    write_report([first, second], tmp_path / "report.html")
    assert "secret" not in str(refusal.value) + (tmp_path / "report.html").read_text()
    with pytest.raises(ValueError, match="are one run"):
        compare([output / "org__a", *output.glob("org__a/results_*")], output / "org__b")


def test_later_calls_add_tasks_and_replace_them(lm_eval, output, tmp_path, caplog):
    lm_eval(tmp_path / "m", "m", ["small", "large"], limit=10)
    lm_eval(tmp_path / "m", "m", ["large"], 1, num_fewshot=2)
    lm_eval(tmp_path / "m/more", "m", ["rolling"])
    results = tm.Results.open(tmp_path / "m")
    assert [results[task]["acc"].examples for task in ("small", "large")] == [10, 40]
    assert "rolling" in results
    assert "is passed over for large" in caplog.text
    base = output / "org__a"
    with pytest.raises(ValueError, match=r"different examples of small.*--limit"):
        compare(base, results)
    shots, prompts = compare(base, results, tasks="large")["notes"]
    assert re.fullmatch(r"On large, the number of shots is 0 in .*org__a and 2 in .*m\.", shots)
    assert prompts.endswith("All inputs differ.")
    assert {shots, prompts} < set(table([base, results]).notes)
    assert re.search(
        r"small +acc +10 of 12 (.|\n)*large \(2-shot\) +acc +40  ", str(table(results))
    )


def test_without_samples_there_are_values_and_no_test(lm_eval, output, tmp_path):
    lm_eval(tmp_path / "named.json", "m", ["both"], log_samples=False)
    (path,) = tmp_path.iterdir()
    logged = json.loads(path.read_text())["results"]["both"]
    found = tm.Results.open(tmp_path)["both"]["acc"]
    assert (found.value, found.examples) == (logged["acc,none"], 52)
    assert found.high - found.value == pytest.approx(1.96 * logged["acc_stderr,none"], rel=1e-4)
    assert "has no example rows" in table(path).notes[0]
    with pytest.raises(ValueError, match="with --log_samples"):
        compare(output / "org__a", tmp_path)


@pytest.mark.parametrize("release", ["0.4.2", "0.4.5"])
def test_the_layouts_of_earlier_releases(output, tmp_path, release):
    """Neither names a sample's filter. The first has no hashes, times or table of directions."""
    source = output / "org__b"
    results, time = results_in(source), "2024-10-09T01-02-03.456789"
    for task in results["configs"]:
        samples = samples_in(source, task)
        for sample in samples:
            del sample["filter"], sample["metrics"]
        if release == "0.4.5":
            lines = "".join(f"{json.dumps(sample)}\n" for sample in samples)
            (tmp_path / f"samples_{task}_{time}.jsonl").write_text(lines)
            continue
        for sample in samples:
            del sample["doc_hash"]
            sample["arguments"] = [list(each.values()) for each in sample["arguments"].values()]
        (tmp_path / f"pretrained__org__b_{task}.jsonl").write_text(json.dumps(samples, indent=2))
    if release == "0.4.2":
        del results["n-samples"], results["higher_is_better"], results["model_name"]
    name = "results.json" if release == "0.4.2" else f"results_{time}.json"
    (tmp_path / name).write_text(json.dumps(results))

    old, new = tm.Results.open(tmp_path), tm.Results.open(source)
    for task in new:
        assert list(old[task].rows()) == list(new[task].rows())
        assert repr(dict(old[task])) == repr(dict(new[task]))


def test_damaged_files_are_refused_or_not_tested(output, tmp_path):
    run = shutil.copytree(output / "org__b", tmp_path / "b")
    (samples,), (results,) = run.glob("samples_large_*"), run.glob("results_*")
    text = samples.read_text()
    samples.write_text(text.replace('"acc": 1.0', '"acc": 0.0', 1))
    with pytest.raises(ValueError, match=r"large acc: .*do not give the logged value"):
        compare(run, run, tasks="large", fail_if_worse=True)
    for damaged, message in [(text[:-9], "cut short"), ("{}\n", "not as lm-eval 0.4 writes")]:
        samples.write_text(damaged)
        with pytest.raises(ValueError, match=message):
            tm.Results.open(run)
    results.write_text(results.read_text()[:99])
    with pytest.raises(ValueError, match=r"results_.* is cut short"):
        tm.Results.open(run)
