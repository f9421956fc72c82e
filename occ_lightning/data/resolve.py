"""Decides which splits a model trains or is evaluated on."""

from contextlib import suppress
from dataclasses import replace

from occ_lightning.data.config import DataConfig
from occ_lightning.data.splitting.leakage import SeenRows
from occ_lightning.data.splitting.requirements import DataRequirements, TrainingHistory
from occ_lightning.data.splitting.splits import RestoredSplits, Splits
from occ_lightning.migrations.data_formats import Format1Rules

_MEASURED_SPLITS = {
    "fit": ("val", "test"),
    "resume": ("val", "test"),
    "validate": ("val",),
    "test": ("test",),
    "predict": (),
}


def resolve_splits(
    config: DataConfig, requirements: DataRequirements, history: TrainingHistory, cached: Splits
) -> Splits:
    """Return the splits of `config` for a model with these `requirements` and this `history`.

    `cached` is returned if it is equivalent, so that no source is read twice.

    Raises:
        ValueError: If a trained model's data has changed, or if the stage would measure the model
            on rows that it has seen.
    """
    if requirements.stage == "load":
        return _create_restored_splits(config, history, cached)
    if requirements.stage == "fit":
        splits = _resolve_new_fit(config, requirements, history, cached)
    else:
        splits = _restore_splits(config, requirements.stage, history, cached)
    for name in _MEASURED_SPLITS[requirements.stage] if history.seen_rows else ():
        fingerprint = splits.compute_fingerprint(name)
        # A split whose `fingerprint` is in `history.record` was checked during that fit.
        if fingerprint and not (
            history.record and history.record.fingerprints[name] == fingerprint
        ):
            splits.check_unseen(name, complete_seen_rows(history, splits))
    return splits


def complete_seen_rows(history: TrainingHistory, splits: Splits) -> SeenRows:
    """Add the training rows that `history` omits, if their source is unchanged.

    Try `splits.config.source` first, then the recorded source.
    """
    record = history.record
    if record and history.seen_rows.is_incomplete_for(record.fingerprints["train"]):
        for config in replace(record.config, source=splits.config.source), record.config:
            with suppress(ValueError, OSError):
                original = _create_restored_splits(config, history, Splits(config, splits.datasets))
                original.check_fingerprints(record, ["train"])
                return history.seen_rows.merge(original.seen_rows)
    return history.seen_rows


def _resolve_new_fit(
    config: DataConfig, requirements: DataRequirements, history: TrainingHistory, cached: Splits
) -> Splits:
    """Restore a trained model's splits if the data is unchanged, or hold out only unseen rows."""
    if cached.requirements.is_shared:
        return cached
    if history.record is not None:
        with suppress(ValueError):  # the data differs from the record
            return _restore_splits(config, "validate", history, cached)
    is_equivalent = (
        not cached.is_restored
        and cached.requirements == requirements
        and cached.history.spec == history.spec
        and cached.history.seen_rows.row_sets == history.seen_rows.row_sets
    )
    return cached if is_equivalent else Splits(config, cached.datasets, requirements, history)


def _restore_splits(
    config: DataConfig, stage: str, history: TrainingHistory, cached: Splits
) -> Splits:
    """Return a trained model's splits, or raise if `config` no longer selects the same rows.

    Another split could hold training rows, so only `test_source` may be new.
    """
    spec, record = history.spec, history.record
    assert spec is not None, "only a trained model has splits to restore"
    verified_names = ["train", "val"]
    if stage in ("test", "predict") and config.test_source is not None:
        history = replace(history, spec=spec.with_handwriting(config.handwriting))
        verified_names = []
    elif record is None:
        if not spec.matches(cached.spec):
            raise ValueError(
                f"{config.source} has {cached.spec}, but the model was trained on {spec}"
            )
        return cached
    splits = _create_restored_splits(config, history, cached)
    if record is not None:
        if stage != "validate" and config.test_source == record.config.test_source:
            verified_names.append("test")
        splits.check_fingerprints(record, verified_names)
    return splits


def _create_restored_splits(config: DataConfig, history: TrainingHistory, cached: Splits) -> Splits:
    spec, record = history.spec, history.record
    if spec and cached.matches_model(spec, record):
        return cached
    is_format_1 = record and record.held_out is None
    requirements = DataRequirements(rules=Format1Rules()) if is_format_1 else None
    return RestoredSplits(config, cached.datasets, requirements, TrainingHistory(spec, record))
