"""The four jobs, which the commands only call, with what they take and return."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.jobs.evaluate import evaluate, infer
    from t5x_metrics._src.jobs.finetune import finetune
    from t5x_metrics._src.jobs.score import score
    from t5x_metrics._src.jobs.task import TextTask
    from t5x_metrics._src.reports.results import Results, TaskResults
    from t5x_metrics._src.scoring.estimates import Estimate
    from t5x_metrics._src.scoring.row_scorers import scorer

__all__ = [
    "Estimate",
    "Results",
    "TaskResults",
    "TextTask",
    "evaluate",
    "finetune",
    "infer",
    "score",
    "scorer",
]
