"""The catalogue's results, from scikit-learn or in float64. An undefined one is NaN."""

import itertools

import numpy as np
import scipy.linalg
import scipy.special
import skimage.metrics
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
        "mape": sk.mean_absolute_percentage_error(labels, predictions, sample_weight=w),
        "r2": sk.r2_score(labels, predictions, sample_weight=w) if varies else np.nan,
        "pearson": covariance[0, 1] / covariance.diagonal().prod() ** 0.5 if varies else np.nan,
    }


def binary(logits, labels, w, threshold=0.5):
    predicted = logits > scipy.special.logit(threshold)
    precision, recall, f1, _ = sk.precision_recall_fscore_support(
        labels, predicted, sample_weight=w, average="binary", zero_division=0
    )
    results = {
        "accuracy": sk.accuracy_score(labels, predicted, sample_weight=w),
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


def one_vs_rest(logits, labels, w):
    shares, classes = scipy.special.softmax(logits, axis=-1), range(logits.shape[1])
    columns = [binary(shares[:, i], labels == i, w) for i in classes]
    results = {
        "log_loss": sk.log_loss(labels, shares, sample_weight=w, labels=classes),
        "brier": sk.brier_score_loss(labels, shares, sample_weight=w, labels=classes),
    }
    for name in ("auroc", "average_precision", *BOUNDS):
        each = np.array([column[name] for column in columns])
        results |= {name: np.nanmean(each), f"class_{name}": each}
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


def confusion(predictions, labels, w, count):
    pair, classes = (labels, predictions), range(count)
    options = {"sample_weight": w, "zero_division": 0}

    def scores(**more):
        three = sk.precision_recall_fscore_support(*pair, **options, **more)[:3]
        four = (*three, sk.jaccard_score(*pair, **options, **more))
        return dict(zip(("precision", "recall", "f1", "iou"), four, strict=True))

    return {
        "accuracy": sk.accuracy_score(*pair, sample_weight=w),
        "matthews": sk.matthews_corrcoef(*pair, sample_weight=w),
        "kappa": sk.cohen_kappa_score(*pair, sample_weight=w),
        "weighted_f1": sk.f1_score(*pair, average="weighted", **options),
        "matrix": sk.confusion_matrix(*pair, labels=classes, sample_weight=w),
        **scores(average="macro"),
        **{f"class_{name}": x for name, x in scores(labels=classes, average=None).items()},
    }


def of_one_order(gains, k):
    """By the textbook's definitions."""
    ranks, relevant = np.flatnonzero(gains[:k]) + 1, max(np.count_nonzero(gains), 1)
    return {
        "mrr": 1 / ranks[0] if len(ranks) else 0,
        "map": (np.arange(1, len(ranks) + 1) / ranks).sum() / relevant,
        "precision": len(ranks) / (k or len(gains)),
        "recall": len(ranks) / relevant,
        "hit_rate": len(ranks) > 0,
    }


def mean_of(results, w=None):
    return {name: np.average([x[name] for x in results], weights=w) for name in results[0]}


def ranking(scores, relevance, w, k):
    """Tries every order of the tied items. scikit-learn's NDCG has its own mean over them."""

    def of_query(row, gains):
        ties = [itertools.permutations(gains[row == score]) for score in np.unique(row)[::-1]]
        orders = [of_one_order(np.concatenate(order), k) for order in itertools.product(*ties)]
        # It takes no infinite score and no single item, so it gets places and one more at the end.
        places = np.unique(row, return_inverse=True)[1]
        return mean_of(orders) | {"ndcg": sk.ndcg_score([[*gains, 0]], [[*places, -1]], k=k)}

    return mean_of(list(map(of_query, scores, relevance)), w)


def image_quality(predictions, labels, w, data_range):
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}

    def of_image(predicted, true):
        pair = np.asarray(true, np.float64), np.asarray(predicted, np.float64)
        return {
            "psnr": skimage.metrics.peak_signal_noise_ratio(*pair, data_range=data_range),
            "ssim": skimage.metrics.structural_similarity(*pair, data_range=data_range, **wang),
        }

    return mean_of(list(map(of_image, predictions, labels)), w)


def frechet(predictions, labels, w=None):
    """From the examples themselves, so that it holds at any rank. A weight is a frequency."""

    def fit(features):
        features = np.asarray(features, np.float64)
        counts = np.ones(len(features)) if w is None else w
        mean = np.average(features, axis=0, weights=counts)
        return mean, (features - mean) * np.sqrt(counts / (counts.sum() - 1))[:, None]

    (mean1, root1), (mean2, root2) = fit(predictions), fit(labels)
    if not np.isfinite(root1).all():
        return np.nan
    overlap = scipy.linalg.svdvals(np.linalg.qr(root1, "r") @ np.linalg.qr(root2, "r").T).sum()
    return ((mean1 - mean2) ** 2).sum() + (root1**2).sum() + (root2**2).sum() - 2 * overlap


def standard_error(values, examples, weights=1.0):
    """Of a weighted mean of tokens, by the textbook's formula for a sample of clusters."""
    values = np.asarray(values, np.float64)
    weights = np.broadcast_to(weights, values.shape).astype(np.float64)
    _, index = np.unique(examples, return_inverse=True)
    residuals = np.bincount(index, weights * (values - np.average(values, weights=weights)))
    return np.sqrt(len(residuals) * residuals.var(ddof=1)) / weights.sum()
