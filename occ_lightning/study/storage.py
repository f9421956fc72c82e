"""The files of a study directory, as specified in docs/compare.md."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from occ_lightning.config import diff_configs
from occ_lightning.data import DataSpec
from occ_lightning.files import write_text
from occ_lightning.migrations.study_formats import (
    Format1Migration,
    Format2Migration,
    Settings,
    StudyMigration,
)
from occ_lightning.names import pluralize
from occ_lightning.study.analysis.statistics import HeldOutRows
from occ_lightning.study.grid import Code
from occ_lightning.study.run_result import RunResult
from occ_lightning.training.run_directory import save_codebook

FORMAT_VERSION = 3
_MIGRATIONS = {1: Format1Migration, 2: Format2Migration}
_SETTINGS_GROUPS = ("rows", "data", "model", "trainer", "run")
# The error message text for a change in each setting whose value is a digest.
_DIGEST_CHANGES = {
    "rows.train": "different training rows",
    "rows.val": "different validation rows",
    "rows.test": "different test rows",
    "data.preprocessor": "different preprocessing",
    "data.dataset": "a Dataset that returned different samples",
}


class StudyDirectory:
    """Reads and writes the study at `path`, which need not exist yet.

    Attributes:
        migration: Converts between the directory's format and the current one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings_path, self._options_path = path / "study.json", path / "options.json"
        version, self._initial_settings = self._load_settings()
        self.migration = _MIGRATIONS.get(version, StudyMigration)(path)

    def load_options(self) -> dict[str, Any]:
        """Return the serializable options of the last `Study` that ran in this directory."""
        if not self._initial_settings:
            return {}
        if reconstructed_options := self.migration.reconstruct_options(self._initial_settings):
            return reconstructed_options
        try:
            options: dict[str, Any] = json.loads(self._options_path.read_bytes())
            options["codebooks"] = [self.path / x if "/" in x else x for x in options["codebooks"]]
        except FileNotFoundError:
            return {}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._options_path} is corrupt; delete it and pass the study's options again"
            ) from error
        return options

    def save_options(
        self, options: Mapping[str, Any], codes: Collection[Code], spec: DataSpec
    ) -> None:
        """Write options.json, with `codes` as its "codebooks"."""
        if not self.migration.read_only_reason:
            names = [code.standard_name or self._save_codebook(code, spec) for code in codes]
            content = {**options, "codebooks": list(dict.fromkeys(names))}
            write_text(self._options_path, json.dumps(content, indent=1))

    def _save_codebook(self, code: Code, spec: DataSpec) -> str:
        """Save a copy, since the original file may change, and return its relative path."""
        path = self.path / "codebooks" / code.digest / f"{to_file_name(code.label)}.csv"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            save_codebook(code.codebook, spec, path)
        return path.relative_to(self.path).as_posix()

    def save_labels(self, spec: DataSpec, held_out: Mapping[str, HeldOutRows]) -> None:
        content: dict[str, Any] = {"class_names": spec.class_names}
        for split, rows in held_out.items():
            content[split] = {x: getattr(rows, x).tolist() for x in ("targets", "folds", "groups")}
        write_text(self.path / "labels.json", json.dumps(content, separators=(",", ":")))

    @contextmanager
    def lock(self, settings: Settings) -> Iterator[None]:
        """Lock the directory, then create a study with `settings` or validate the existing one."""
        is_occupied = self.path.is_file() or any(self.path.glob("[!.]*"))
        if is_occupied and not self._settings_path.exists():
            raise ValueError(f"{self.path} exists and has no study.json; use a different `out`")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            file_lock = FileLock(self.path / ".lock").acquire(0)
        except Timeout:
            raise ValueError(
                f"{self.path} is locked because another study is running in it; "
                "wait for that study, or use a different `out`"
            ) from None
        with file_lock:
            if saved_settings := self._load_settings()[1]:
                self._require_same_settings(settings, saved_settings)
            else:
                content = {"format_version": FORMAT_VERSION, **settings}
                write_text(self._settings_path, json.dumps(content, indent=1))
            (self.path / "runs").mkdir(exist_ok=True)
            yield

    def load_completed_runs(self, keys: Collection[str]) -> dict[str, RunResult]:
        """Return the stored runs among `keys` that need no training.

        A failed run is omitted so that it is retried. A diverged run would only diverge again.
        """
        paths = {key: self.path / "runs" / f"{key}.json" for key in keys}
        runs = {key: _load_run(path) for key, path in paths.items() if path.exists()}
        if not self.migration.read_only_reason:
            return {key: run for key, run in runs.items() if run.status != "failed"}
        if missing_count := len(paths) - len(runs):
            raise ValueError(
                f"The study in {self.path} is missing {pluralize(missing_count, 'run')} and is "
                f"read-only: {self.migration.read_only_reason}. Request only its stored runs, or "
                "use a different `out`"
            )
        return runs

    def save_run(self, key: str, run: RunResult) -> None:
        content = json.dumps(asdict(run), separators=(",", ":"))
        write_text(self.path / "runs" / f"{key}.json", content)

    def _load_settings(self) -> tuple[int, Settings]:
        """Return the format version and the settings, which are empty if there is no study."""
        if not self._settings_path.exists():
            return FORMAT_VERSION, {}
        try:
            content = json.loads(self._settings_path.read_bytes())
            if (version := content["format_version"]) <= FORMAT_VERSION:
                return version, {group: dict(content.get(group, {})) for group in _SETTINGS_GROUPS}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._settings_path} is corrupt or is not a study file; use a different `out`"
            ) from error
        raise ValueError(
            f"{self.path} has format {version}, which is newer than {FORMAT_VERSION}; "
            "upgrade occ_lightning"
        )

    def _require_same_settings(self, current: Settings, saved: Settings) -> None:
        changes = {
            f"{group}.{name}": values
            for group in _SETTINGS_GROUPS
            for name, values in diff_configs(current[group], saved[group]).items()
        }
        changes.pop("model.lr", None)  # each run's key includes its learning rate
        if changes:
            # A different fold count also changes the rows, so it is reported first.
            name = "run.folds" if "run.folds" in changes else next(iter(changes))
            current_value, saved_value = changes[name]
            change = _DIGEST_CHANGES.get(name, f"{name} {saved_value!r}, not {current_value!r}")
            raise ValueError(
                f"The study in {self.path} was created with {change}; "
                "use the same data and settings, or a different `out`"
            )


def get_default_directory(settings: Settings) -> Path:
    """Return the directory of a study without `out`, named by a digest of its `settings`."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    return Path("studies", digest.hexdigest()[:8])


def to_file_name(label: str) -> str:
    return re.sub(r"[/\\:]", "_", label)


def _load_run(path: Path) -> RunResult:
    try:
        return RunResult(**json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt; delete it to repeat that run") from error
