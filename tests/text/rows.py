def rows_of(targets, predictions):
    pairs = zip(targets, predictions, strict=True)
    return [{"target": target, "prediction": prediction} for target, prediction in pairs]
