"""A refit detects earlier training rows after a change of dtype, container or text format."""

import numpy as np
import pandas as pd
import pytest

from occ_lightning import ClassificationDataModule, CodeClassifier, training

ROW_COUNT = 90
LABELS = np.arange(ROW_COUNT) % 3
IMAGES = np.random.RandomState(0).randint(256, size=(ROW_COUNT, 1, 6, 5)).astype(np.uint8)
FEATURES = np.random.RandomState(1).randint(200, size=(ROW_COUNT, 5))
FRAME = pd.DataFrame(FEATURES).add_prefix("x")
IS_ODD = np.arange(ROW_COUNT) % 2
DATES = pd.Timestamp("2020-01-01") + pd.to_timedelta(IS_ODD, "D")
CASES = {
    "unit_range_floats": (IMAGES, IMAGES / 255),
    "unscaled_floats": (IMAGES, IMAGES.astype(np.float32)),
    "uint8": (IMAGES.astype(np.float32), IMAGES),
    "feature_dtype": (FEATURES.astype(np.uint8), FEATURES.astype(np.float64)),
    "frame": (FEATURES, FRAME),
    "array": (FRAME, FEATURES),
    "trailing_period": (
        FRAME.assign(color=np.where(IS_ODD, "red", "tan")),
        FRAME.assign(color=np.where(IS_ODD, "red.", "tan.")),
    ),
    "date": (FRAME.assign(day=DATES), FRAME.assign(day=DATES.strftime("%Y/%m/%d"))),
}


@pytest.mark.parametrize("case", CASES)
def test_refit_validates_on_untrained_rows(case):
    original_inputs, converted_inputs = CASES[case]
    model = CodeClassifier(**({"channels": [2]} if original_inputs.ndim == 4 else {"hidden": [4]}))
    original_data = ClassificationDataModule.from_datasets((original_inputs, LABELS), val_size=30)
    reversed_data = ClassificationDataModule.from_datasets(
        (converted_inputs[::-1], LABELS[::-1]), val_size=20
    )
    options = {"max_steps": 1, "test": False, "enable_progress_bar": False}
    training.fit(model, original_data, **options)
    if case in ("unscaled_floats", "uint8"):  # The pixel scale differs by a factor of 255.
        with pytest.raises(ValueError, match="cast the inputs to the training data's dtype"):
            training.fit(model, reversed_data, **options)
        model = CodeClassifier(backbone=model.backbone)
    training.fit(model, reversed_data, **options)
    val_indices = ROW_COUNT - 1 - reversed_data.val_rows.indices.numpy()
    assert set(val_indices) <= set(original_data.val_rows.indices.tolist())
