"""Cross-fitted validation scores of real runs on a single split."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.studies import MODEL
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import WeightAveraging
from pandas.testing import assert_frame_equal

from occ_lightning import ClassificationDataModule, CodeClassifier, functional, study, training
from occ_lightning.study.execution.cross_fitting import (
    CrossFitSelector,
    assign_halves,
    is_fit_validation,
)
from occ_lightning.study.reporting import text
from occ_lightning.study.run_result import CROSS_FITTED


def create_dataset(seed, row_count, label_noise, class_count=4):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(row_count, 8)).astype(np.float32)
    scores = inputs[:, :class_count] + label_noise * rng.normal(size=(row_count, class_count))
    return inputs, scores.argmax(1)


def create_data(val_row_count=60, label_noise=1.0, test_label_shift=0, **options):
    train, val = create_dataset(0, 64, label_noise), create_dataset(1, val_row_count, label_noise)
    test_inputs, test_labels = create_dataset(2, 300, label_noise)
    test = test_inputs, (test_labels + test_label_shift) % 4
    return ClassificationDataModule.from_datasets(train, val, test, batch_size=64, **options)


def run_study(data, output_directory, model=(), trainer=(), **options):
    return study.Study(
        data,
        model=MODEL | dict(model),
        trainer={"accelerator": "cpu", **dict(trainer)},
        **{"codebooks": "one_hot", "seeds": 1, "threads": 1, "out": output_directory} | options,
    ).run(progress=False)


class RandomizeHead(Callback):
    """Makes the validated models independent, as a function of the seed and the epoch."""

    def on_train_batch_end(self, trainer, model, *_):
        for parameter in model.head.parameters():
            parameter.data.normal_()


def test_halves_are_balanced_and_do_not_split_groups():
    groups = np.random.default_rng(0).permutation(np.arange(0, 300, 3).repeat(4))
    halves = pd.Series(assign_halves(groups).numpy())
    assert (halves.groupby(groups).nunique() == 1).all()
    assert halves.sum() == 200
    assert halves.tolist() == assign_halves(groups).tolist()


def test_random_labels_give_chance_level_validation_error(tmp_path):
    findings = run_study(
        create_data(val_row_count=40, label_noise=1e6),
        tmp_path,
        trainer={"max_epochs": 20, "callbacks": RandomizeHead()},
        seeds=5,
        monitor="error",
    )
    assert findings.runs["val_error"].mean() < 0.68
    assert findings.summary["val_error"][0] == pytest.approx(0.75, abs=0.05)
    validation_table = next(iter(text.create_verdict_tables(findings).values()))
    assert validation_table[1][4].startswith(f"{100 * findings.summary['val_error'][0]:.2f}")


def test_test_labels_do_not_affect_recommendation(tmp_path):
    first, second = (
        run_study(
            create_data(val_row_count=300, label_noise=0, test_label_shift=shift),
            tmp_path / str(shift),
            model={"lr": 0.1},
            trainer={"max_epochs": 5},
            codebooks=["one_hot", "binary"],
            baseline="binary",
            seeds=3,
        )
        for shift in (0, 1)
    )
    assert first.summary["test_error"].max() < 0.5 < second.summary["test_error"].min()
    assert first.recommendation.difference == second.recommendation.difference
    assert text.format_recommendation(first) == text.format_recommendation(second)
    assert "validation" in text.format_recommendation(first)
    assert_frame_equal(*(x.summary.filter(like="val_") for x in (first, second)), check_exact=True)


class ReplaceWeights(Callback):
    """Validates epoch `i` with weights drawn from `weight_seeds[i]`."""

    def __init__(self, weight_seeds):
        self.weight_seeds = weight_seeds

    def on_train_batch_end(self, trainer, model, *_):
        generator = torch.Generator().manual_seed(self.weight_seeds[trainer.current_epoch])
        for parameter in model.parameters():
            parameter.data.normal_(std=0.3, generator=generator)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.reset_running_stats()


class RecordMonitorPerHalf(Callback):
    """Computes the monitor in a separate forward pass, as a reference for `CrossFitSelector`."""

    history: ClassVar[list] = []  # a class attribute, because each run deep-copies its callbacks

    def on_validation_epoch_start(self, trainer, model):
        if not is_fit_validation(trainer):
            return
        data = trainer.datamodule
        targets = data.val_rows.targets
        with trainer.precision_plugin.forward_context():
            logits = model.head.logits(model(data.val_rows.inputs))
        options = {"codebook": model.codebook, "reduction": "none"}
        metrics = {
            "error": model.head.decode(logits) != targets,
            "ce": functional.cross_entropy(logits, targets, **options),
            "mse": functional.mse(logits, targets, **options),
        }
        halves = assign_halves(data.splits.get_row_groups("val")).numpy()
        self.history.append(pd.DataFrame(metrics).groupby(halves).mean())


@pytest.mark.parametrize(
    ("monitor", "model_options", "trainer_options"),
    [
        ("error", {}, {"num_sanity_val_steps": 1}),
        ("mse", {}, {"precision": "bf16-mixed"}),
        ("error", {"decoder": "median"}, {}),
        ("ce", {"codebook": "learnt", "num_outputs": 3, "bits": 5}, {}),
    ],
)
def test_each_half_is_scored_at_epoch_selected_by_other_half(
    tmp_path, monkeypatch, monitor, model_options, trainer_options
):
    monkeypatch.setattr("occ_lightning.data.datamodule.EVALUATION_BATCH_SIZE", 7)
    data = create_data(val_row_count=20, label_noise=1e6, classes=[0, 1, 2, 3])

    def run_trial(name, weight_seeds, *callbacks):
        trainer = {"callbacks": [ReplaceWeights(weight_seeds), *callbacks], **trainer_options}
        (run,) = run_study(
            data,
            tmp_path / name,
            model_options,
            trainer | {"max_epochs": len(weight_seeds)},
            codebooks=model_options.get("codebook", "one_hot"),
            monitor=monitor,
        ).baseline
        assert run.status == "ok", run.message
        return run

    RecordMonitorPerHalf.history.clear()
    actual = pd.DataFrame(
        run_trial("all", range(8), RecordMonitorPerHalf()).row_values[CROSS_FITTED]
    )
    history = pd.concat(RecordMonitorPerHalf.history, keys=range(8))
    epochs = [history.xs(half, level=1).sort_values([monitor, "ce"]).index[0] for half in (0, 1)]
    assert epochs[0] != epochs[1]
    halves = assign_halves(data.splits.get_row_groups("val")).numpy()
    for half, epoch in enumerate(epochs):
        reference = run_trial(f"epoch_{epoch}", [int(epoch)])
        expected = pd.DataFrame(
            {"classes": reference.predictions["val"]} | reference.row_values["val"]
        )
        assert_frame_equal(actual[halves != half], expected[halves != half])


@pytest.mark.parametrize("averages_weights", [False, True])
def test_selector_does_not_change_fit(tmp_path, averages_weights):
    def fit_model(*callbacks):
        seed_everything(0)
        model = CodeClassifier(dropout=0.5, **MODEL)
        training.fit(
            model,
            create_data(label_noise=0),
            callbacks=[*[WeightAveraging()] * averages_weights, *callbacks],
            max_epochs=3,
            default_root_dir=tmp_path,
            accelerator="cpu",
        )
        return dict(model.named_parameters()), torch.get_rng_state()

    selector = CrossFitSelector(assign_halves(np.zeros(60, int)), "ce")
    weights, rng_state = fit_model(selector)
    torch.testing.assert_close((weights, rng_state), fit_model(), rtol=0, atol=0)
    for epoch in selector.epochs_by_half.values():  # a single group, so half 1 is empty
        assert epoch.validation_index == 2
        torch.testing.assert_close({name: epoch.state_dict[name] for name in weights}, weights)


@pytest.mark.parametrize(
    "model_options",
    [{}, {"codebook": "binary", "activation": "sigmoid"}, {"codebook": "learnt", "num_outputs": 4}],
)
def test_half_totals_sum_to_logged_monitor_with_many_classes(tmp_path, model_options):
    inputs = create_dataset(0, 600, 0)[0]
    data = ClassificationDataModule.from_datasets((inputs, np.arange(600) % 200), val_size=200)
    selector = CrossFitSelector(assign_halves(np.arange(200)), "mse")
    run = training.fit(
        CodeClassifier(**MODEL, **model_options),
        data,
        monitor="mse",
        callbacks=[selector],
        max_epochs=1,
        default_root_dir=tmp_path,
        accelerator="cpu",
    )
    actual = np.sum([epoch.sort_key for epoch in selector.epochs_by_half.values()], 0) / 200
    assert actual == pytest.approx([run.measures["val_mse"], run.measures["val_ce"]], rel=1e-5)
