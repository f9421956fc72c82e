"""Equal values give equal predictions in every dtype and container."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.array_data import (
    SMALL_MODEL_OPTIONS,
    build_model,
    create_counts,
    create_data,
    create_dataset,
)

from occ_lightning import ClassificationDataModule, CodeClassifier, training

DTYPES = [
    np.dtype(name)
    for name in [
        "?",
        "u1",
        "u2",
        "u4",
        "u8",
        "i1",
        "i2",
        "i4",
        "i8",
        "f2",
        "f4",
        "f8",
        "g",
        ">i4",
        ">f8",
        "O",
    ]
]
TENSOR_DTYPES = [dtype for dtype in DTYPES if dtype.isnative and dtype.char not in "gO"]
QUIET_TRAINER_OPTIONS = {"enable_progress_bar": False, "enable_model_summary": False}


def fit_model(data, max_epochs=8, **model_options):
    model = CodeClassifier(lr=0.03, **model_options)
    return model, training.fit(model, data, max_epochs=max_epochs, **QUIET_TRAINER_OPTIONS)


def create_offset_data(offset, shape=(6,), scale=1.0):
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=500)
    noise = generator.normal(size=(500, *shape))
    noise[y == 1, 0] += 5
    return offset + scale * noise, y


@pytest.mark.parametrize(
    ("training_dtype", "maximum"),
    [
        (dtype, maximum)
        for maximum in (1, 100)
        for dtype in DTYPES
        if dtype.kind != "b" or maximum == 1
    ],
    ids=str,
)
def test_features_give_equal_predictions_in_every_dtype(training_dtype, maximum):
    x, y = create_counts(maximum, seed=maximum)
    expected = build_model(create_data(x.astype("f4"), y), **SMALL_MODEL_OPTIONS).log_probs(
        x.astype("f4")
    )
    has_tensor = training_dtype in TENSOR_DTYPES
    for container in ["array", "dataset"][: 1 + has_tensor]:
        model = build_model(
            create_data(x.astype(training_dtype), y, container), **SMALL_MODEL_OPTIONS
        )
        for dtype in DTYPES[maximum > 1 :]:
            values = x.astype(dtype)
            assert torch.equal(model.log_probs(values), expected), dtype
            if dtype in TENSOR_DTYPES:
                assert torch.equal(model.log_probs(torch.from_numpy(values)), expected), dtype
        for values in x.tolist(), pd.DataFrame(x), torch.from_numpy(x).bfloat16():
            assert torch.equal(model.log_probs(values), expected)


@pytest.mark.parametrize("dtypes", [("?", "u1"), ("u1", "f4"), ("i8", "u1")], ids="-".join)
def test_files_and_test_sets_may_have_another_dtype(dtypes):
    x = create_counts(1, row_count=500)[0]
    y = x[:, 0] + 2 * x[:, 1]
    train, test = x[:400].astype(dtypes[0]), x[400:].astype(dtypes[1])
    np.savez("data.npz", x_train=train, y_train=y[:400], x_test=test, y_test=y[400:])
    model, run = fit_model(
        ClassificationDataModule("data.npz", batch_size=32), **SMALL_MODEL_OPTIONS
    )
    assert run.measures["test_accuracy"] > 0.95
    np.savetxt("test.txt", test, fmt="%d")
    for name in "data.npz", "test.txt":
        training.predict(training.load(run.folder)[0], name, **QUIET_TRAINER_OPTIONS)
        assert (
            pd.read_csv("predictions.csv").label.tolist() == model.predict(test)[1][:, 0].tolist()
        )


@pytest.mark.parametrize("container", ["array", "dataset"])
@pytest.mark.parametrize("shape", [(24,), (2, 5, 6)])
@pytest.mark.parametrize("trains_on_uint8", [True, False])
def test_training_rows_in_another_dtype_are_rejected_as_test_rows(
    container, shape, trains_on_uint8
):
    x, y = create_counts(255, shape)
    uint8_x, float_x = x.astype("u1"), x / (255 if len(shape) > 1 else 1)
    train, test = (uint8_x, float_x) if trains_on_uint8 else (float_x, uint8_x)
    test = create_dataset(test[:60], y[:60]) if container == "dataset" else (test[:60], y[:60])
    with pytest.raises(ValueError, match="largely a copy"):
        create_data(train, y, test=test).create_record()


def test_model_for_custom_loaders_does_not_divide_uint8_features():
    x = torch.from_numpy(create_counts(200)[0])
    model = CodeClassifier(num_classes=3, input_shape=24).eval()
    assert torch.equal(model(x.byte()), model(x.float()))


def test_outliers_are_clipped_in_every_container():
    x, y = create_counts(3)
    x[5, 2] = 10**6
    model = build_model(data := create_data(x, y), **SMALL_MODEL_OPTIONS)
    expected = model.log_probs(x)
    assert list(data.spec.preprocessor.clip) == [2]
    assert torch.equal(model.log_probs(torch.from_numpy(x)), expected)
    encoder = create_data(x, y, "dataset").splits.source.train.inputs.create_encoder(data.spec)
    assert encoder(torch.arange(120)).max() == data.spec.preprocessor.clip[2][1]
    assert data.spec.preprocessor.clip[2][1] < 10


@pytest.mark.parametrize("container", ["array", "dataset"])
def test_uint8_masks_are_not_divided_by_255(container):
    x, y = create_counts(1, (2, 5, 6))
    data = create_data(x.astype("u1"), y, container)
    model = build_model(data)
    assert data.train_rows.inputs.dtype == torch.float32
    assert data.train_rows.inputs.max() == 1
    for dtype in TENSOR_DTYPES:
        for values in x.astype(dtype), torch.from_numpy(x.astype(dtype)):
            assert torch.equal(model.log_probs(values), model.log_probs(x.astype("u1")))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_images_on_an_ambiguous_scale_are_rejected(convert):
    x, y = create_counts(255, (2, 5, 6))
    masks = x > 127
    for train, inputs in (x.astype("u1"), x), (x, x.astype("u1")), (masks, masks.astype("u1")):
        with pytest.raises(ValueError, match="divides only uint8 inputs by 255"):
            build_model(create_data(train, y)).predict(convert(inputs))
    model = build_model(create_data(x.astype("u1"), y))
    torch.testing.assert_close(model.log_probs(convert(x / 255)), model.log_probs(x.astype("u1")))


@pytest.mark.parametrize(
    ("offset", "shape", "container", "model_options"),
    [
        (1e5, (6,), "array", SMALL_MODEL_OPTIONS),
        (-1e5, (6,), "dataset", SMALL_MODEL_OPTIONS),
        (1.7e12, (6,), "array", SMALL_MODEL_OPTIONS),
        (1.7e12, (6,), "dataset", SMALL_MODEL_OPTIONS),
        (np.array([0, 1e5, 0, -3e7, 0, 0]), (6,), "array", SMALL_MODEL_OPTIONS | {"num_bins": 4}),
        (1e5, (6,), "array", {"hidden": [], "head_depth": 0}),
        (1e5, (6,), "array", SMALL_MODEL_OPTIONS | {"num_classes": 2, "input_shape": 6}),
        (1e5, (2, 5, 6), "array", {"channels": [4], "head_depth": 0}),
    ],
)
def test_features_with_a_large_offset_are_learned(offset, shape, container, model_options):
    x, y = create_offset_data(offset, shape)
    data = create_data(x, y, container, test_size=0.2, batch_size=32)
    model, run = fit_model(data, 4, **model_options)
    assert run.measures["test_accuracy"] > 0.95
    expected = model.log_probs(x)
    assert (expected.argmax(1).numpy() == y).mean() > 0.95
    loaded_model = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    for inputs in x[:1], torch.from_numpy(x[:1]):
        torch.testing.assert_close(loaded_model.log_probs(inputs), expected[:1])


def test_features_with_a_small_scale_are_learned():
    data = create_data(*create_offset_data(0.5, scale=1e-6), test_size=0.2, batch_size=32)
    assert fit_model(data, 4, **SMALL_MODEL_OPTIONS)[1].measures["test_accuracy"] > 0.95


def test_large_constant_feature_is_centered():
    x, y = create_offset_data(0)
    x[:, 3] = 1e5
    assert list(build_model(create_data(x, y), **SMALL_MODEL_OPTIONS).input_encoding.offsets) == [3]


def test_offsets_persist_in_a_refit_and_a_reused_backbone():
    x, y = create_offset_data(1e5)
    model = build_model(create_data(x, y), **SMALL_MODEL_OPTIONS)
    expected = model.input_encoding.offsets
    shifted_data = create_data(x + 2, y)
    reused_backbone_model = build_model(shifted_data, backbone=model.backbone)
    model.prepare_fit(shifted_data)
    assert model.input_encoding.offsets == reused_backbone_model.input_encoding.offsets
    assert reused_backbone_model.input_encoding.offsets == expected
    assert expected != {}
    assert not build_model(shifted_data, backbone=torch.nn.Linear(6, 4)).input_encoding.offsets


def test_half_precision_that_cannot_represent_a_feature_is_rejected():
    data = create_data(*create_offset_data(1e5))
    with pytest.raises(ValueError, match=r"bfloat16 cannot represent feature .* bf16-mixed"):
        training.fit(
            CodeClassifier(**SMALL_MODEL_OPTIONS),
            data,
            max_steps=1,
            precision="bf16-true",
            **QUIET_TRAINER_OPTIONS,
        )


def test_offsets_are_cached_and_updated_by_load_state_dict():
    labels = np.arange(60) % 2
    features = np.random.RandomState(0).randn(60, 3)
    models = [CodeClassifier(hidden=[4]), CodeClassifier(hidden=[4])]
    for model, offset in zip(models, (1e3, 1e5), strict=True):
        data = ClassificationDataModule.from_datasets((features + offset, labels))
        training.fit(model, data, max_steps=1, test=False)
    inputs = torch.from_numpy(features + 1e5).float()
    models[0](inputs)
    models[0].load_state_dict(models[1].state_dict())
    torch.testing.assert_close(models[0](inputs), models[1](inputs))
    with torch.profiler.profile() as profile:
        models[0](inputs)
    # Every call of torch.tensor records an aten::lift_fresh event.
    assert "aten::lift_fresh" not in {event.name for event in profile.events()}
