from t5x_metrics._src.interop.seqio.file_tasks import file_task

__all__ = ["file_task"]
