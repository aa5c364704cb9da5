"""The catalogue's results, from scikit-learn or in float64. An undefined one is NaN."""

import numpy as np
import scipy.special
import sklearn.metrics as sk

BOUNDS = {"auroc_bound": 0.0, "average_precision_bound": 0.0}  # Of few scores, which stay apart.


def regression(predictions, labels, w):
    mse = sk.mean_squared_error(labels, predictions, sample_weight=w)
    covariance = np.cov(predictions, labels, aweights=w, ddof=0)
    varies = np.ptp(labels) > 0
    return {
        "mse": mse,
        "rmse": mse**0.5,
        "mae": sk.mean_absolute_error(labels, predictions, sample_weight=w),
        "r2": sk.r2_score(labels, predictions, sample_weight=w) if varies else np.nan,
        "pearson": covariance[0, 1] / covariance.diagonal().prod() ** 0.5 if varies else np.nan,
    }


def binary(logits, labels, w):
    precision, recall, f1, _ = sk.precision_recall_fscore_support(
        labels, logits > 0, sample_weight=w, average="binary", zero_division=0
    )
    results = {
        "accuracy": sk.accuracy_score(labels, logits > 0, sample_weight=w),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "brier": np.average((scipy.special.expit(logits) - labels) ** 2, weights=w),
        "log_loss": np.average(np.logaddexp(0, np.where(labels, -logits, logits)), weights=w),
        **dict.fromkeys(["auroc", "average_precision", *BOUNDS], np.nan),
    }
    if labels.any():
        results["average_precision"] = sk.average_precision_score(labels, logits, sample_weight=w)
        results["average_precision_bound"] = 0.0
    if labels.any() and not labels.all():
        results["auroc"] = sk.roc_auc_score(labels, logits, sample_weight=w)
        results["auroc_bound"] = 0.0
    return results


def multilabel(logits, labels, w):
    columns = [binary(logits[:, i], labels[:, i], w) for i in range(labels.shape[1])]
    results = {}
    for name, micro in binary(logits.ravel(), labels.ravel(), w.repeat(len(columns))).items():
        each = np.array([column[name] for column in columns])
        results |= {
            f"micro_{name}": micro,
            f"macro_{name}": np.nanmean(each),
            f"class_{name}": each,
        }
    return results


def calibration(logits, labels, w, bins=15):
    confidence = scipy.special.softmax(logits, axis=-1).max(axis=-1)
    index = np.digitize(confidence, np.linspace(0, 1, bins + 1)[1:-1], right=True)
    weight, confident, right = (
        np.bincount(index, w * x, bins) for x in (1, confidence, logits.argmax(axis=-1) == labels)
    )
    curve = {"bin_confidence": confident / weight, "bin_accuracy": right / weight}
    gaps = np.abs(curve["bin_accuracy"] - curve["bin_confidence"])
    return {"ece": np.nansum(gaps * weight / w.sum()), "bin_share": weight / w.sum(), **curve}


def standard_error(values, examples, weights=1.0):
    """Of a weighted mean of tokens, by the textbook's formula for a sample of clusters."""
    values = np.asarray(values, np.float64)
    weights = np.broadcast_to(weights, values.shape).astype(np.float64)
    _, index = np.unique(examples, return_inverse=True)
    residuals = np.bincount(index, weights * (values - np.average(values, weights=weights)))
    return np.sqrt(len(residuals) * residuals.var(ddof=1)) / weights.sum()
