"""JSON for seqio's values."""

import json
from typing import Any

import seqio

from t5x_metrics._src.base.json_lines import spell_non_finite


class StrictEncoder(seqio.loggers.TensorAndNumpyEncoder):
    """seqio's encoder, but NaN and infinities become text, as in our own logs."""

    def encode(self, value: Any) -> str:
        return json.dumps(spell_non_finite(json.loads(super().encode(value))))
