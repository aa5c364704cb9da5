"""The families of models, by the `model_type` in a checkpoint's `config.json`."""

from typing import Any

from t5x_metrics._src.models.decoder.config import FAMILY_NAMES
from t5x_metrics._src.models.decoder.hugging_face import DECODER_FAMILY
from t5x_metrics._src.models.family import Description, Family
from t5x_metrics._src.models.t5.hugging_face import T5_FAMILY

FAMILIES: dict[str, Family[Any]] = {
    "t5": T5_FAMILY,
    "mt5": T5_FAMILY,
    **dict.fromkeys(FAMILY_NAMES, DECODER_FAMILY),
}


def family_described_by(description: Description) -> Family[Any]:
    model_type = description.get("model_type")
    if model_type not in FAMILIES:
        raise ValueError(
            f"The checkpoint holds a {model_type!r} model, and only {', '.join(FAMILIES)} load by "
            "themselves. For another kind, bind MODEL to a model of your own."
        )
    return FAMILIES[model_type]


def family_of(model: object) -> Family[Any] | None:
    return next((family for family in FAMILIES.values() if isinstance(model, family.model)), None)
