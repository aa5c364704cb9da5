from t5x_metrics._src.interop.seqio.tasks import Split

__all__ = ["Split"]
