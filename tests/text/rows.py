import numpy as np
import scipy.stats


def rows_of(targets, predictions):
    pairs = zip(targets, predictions, strict=True)
    return [{"target": target, "prediction": prediction} for target, prediction in pairs]


def log_likelihood_interval(scores):
    """The delta method's for the log of the mean, with Satterthwaite's degrees of freedom."""
    size, mean = len(scores), np.mean(scores)
    spread_of_squares = scipy.stats.kurtosis(scores, fisher=False) - 1
    freedom = min(size - 1, 2 * size / max(spread_of_squares, 1e-9))
    logarithm = scipy.stats.t(freedom, np.log(-mean), scipy.stats.sem(scores) / -mean)
    low, high = logarithm.interval(0.95)
    return -np.exp(high), -np.exp(low)
