def get_loss_normalizing_factor_and_weights(setting, batch):
    """For unpacked rows."""
    weights = batch.get("decoder_loss_weights")
    if not isinstance(setting, str):
        return setting, weights
    by_setting = {
        "NUM_REAL_TARGET_TOKENS": weights,
        "AVERAGE_PER_SEQUENCE": weights / weights.sum(axis=1, keepdims=True),
    }
    return by_setting[setting].sum(), by_setting[setting]
