"""`occ compare`."""

import shlex
import textwrap
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

import docstring_parser
import pandas as pd
from lightning.pytorch.cli import LightningArgumentParser

from occ_lightning.cli.allocator import configure_allocator
from occ_lightning.cli.config_cli import ConfigCLI
from occ_lightning.cli.parser import UsageError, replace_names_with_flags
from occ_lightning.cli.printing import print_data_summary
from occ_lightning.data import ClassificationDataModule
from occ_lightning.models import CodeClassifier
from occ_lightning.study import Findings, Study
from occ_lightning.study.config import StudyConfig
from occ_lightning.study.grid import to_unique_list
from occ_lightning.study.reporting import report, text

# The members of each option's union type. LightningCLI declares data, model and trainer itself.
_OPTION_TYPES = {
    name: get_args(hint)
    for name, hint in get_type_hints(StudyConfig).items()
    if name not in ("_", "data", "model", "trainer")
}
_LIST_OPTIONS = [name for name, types in _OPTION_TYPES.items() if get_origin(types[0]) is Sequence]
# Flags of `occ fit`, and the study option that overrides each.
_OVERRIDDEN_FLAGS = {
    "--seed_everything": "seeds",
    "--model.codebook": "codebooks",
    "--model.num_outputs": "num_outputs",
    "--model.loss": "losses",
    "--model.activation": "activations",
    "--model.lr": "lrs",
}


class _StudyCLI(ConfigCLI):
    list_flags = (*ConfigCLI.list_flags, *(f"--{name}" for name in _LIST_OPTIONS))

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        for parameter in docstring_parser.parse(Study.__doc__ or "").params:
            if (name := parameter.arg_name) in _OPTION_TYPES:
                parser.add_argument(
                    f"--{name}", type=_get_flag_type(name), default=None, help=parameter.description
                )

    def instantiate_classes(self) -> None:
        """Instantiate the objects that options refer to, except the model, which `Study` builds."""
        if self.subclass_mode_model:
            raise UsageError("occ compare always trains CodeClassifier; remove model.class_path")
        get_arguments: Any = lambda _, **arguments: arguments  # noqa: E731
        classes = [CodeClassifier] + ([] if self.subclass_mode_data else [ClassificationDataModule])
        instances = self.parser.instantiate(
            self.config, instantiators=[(get_arguments, cls, True) for cls in classes]
        )
        data = instances.data
        self.data = data if self.subclass_mode_data else self.get_arguments("data", data, True)
        self.model_options = self.get_arguments("model", instances.model, True)
        self.trainer_options = self.get_arguments("trainer", vars(instances.trainer), True)


def _get_flag_type(name: str) -> Any:
    """Return the parser's type for the option `name`. `StudyConfig` validates strings."""
    declared_type = _OPTION_TYPES[name][0]
    item_type = get_args(declared_type)[0] if name in _LIST_OPTIONS else declared_type
    scalar_type: Any = item_type if item_type in (int, float) else str
    return list[scalar_type] | scalar_type | None if name in _LIST_OPTIONS else scalar_type | None


def run(name: str, description: str, arguments: list[str]) -> None:
    cli = _StudyCLI(name, args=arguments, run=False, auto_configure_optimizers=False)
    _validate_flags(cli)
    configure_allocator()
    options = {key: cli.config[key] for key in _OPTION_TYPES}
    if options["codebooks"]:
        options["codebooks"] = [cli.resolve_path(x) for x in to_unique_list(options["codebooks"])]
    if options["lrs"] is not None and (lr := cli.model_options.pop("lr", None)) is not None:
        print(f"--lrs overrides the config's model.lr of {lr:g}.")
    study = Study(cli.data, model=cli.model_options, trainer=cli.trainer_options, **options)
    print_data_summary(study.describe_data())
    tuning_clause = f" and {study.tuning_run_count} for tuning" if study.tuning_run_count else ""
    print(
        f"{'Reopened' if study.path.exists() else 'New'} study: {study.path}. "
        f"Configurations: {len(study.grid)}. "
        f"Runs of each: {len(study.seeds) * len(study.folds)}{tuning_clause}. "
        f"Parallel jobs: {study.workers.job_count}. Threads per job: {study.workers.thread_count}.",
        flush=True,
    )
    try:
        findings = study.run(cli.trainer_options.get("enable_progress_bar", True))
    except KeyboardInterrupt:
        print(f"Interrupted. Completed runs are in {study.path}; repeat the command to resume.")
        raise
    _print_findings(findings)
    if findings.recommendation:
        config_path = study.path / report.CONFIG_FILE_NAME
        print("Train it with: occ fit --config", shlex.quote(str(config_path)))
    print("Report:", study.path / report.REPORT_FILE_NAME)
    if (findings.runs["status"] != "ok").all():
        raise ValueError(f"No run succeeded: {text.list_run_failures(findings)[0]}")


def _validate_flags(cli: ConfigCLI) -> None:
    """Raise if a flag on the command line would be ignored."""
    for flag, option in _OVERRIDDEN_FLAGS.items():
        if cli.flag_counts[flag] and cli.config[option] is not None:
            raise UsageError(f"{flag} has no effect when --{option} is set; remove one of them")
    for name in _LIST_OPTIONS:
        if (count := cli.flag_counts[f"--{name}"]) > 1:
            raise UsageError(f"--{name} appears {count} times; pass it once, with all its values")


def _print_findings(findings: Findings) -> None:
    for title, (header, *rows) in text.create_verdict_tables(findings).items():
        print("", f"{title}:", pd.DataFrame(rows, columns=header).to_string(index=False), sep="\n")
    print()
    paragraphs = (
        " ".join([text.format_method(findings), *text.list_caveats(findings)]),
        *text.list_run_failures(findings),
        text.format_monitor_conclusion(findings),
        text.format_recommendation(findings),
    )
    for paragraph in filter(None, paragraphs):
        print(
            textwrap.fill(replace_names_with_flags(paragraph), 100, break_on_hyphens=False),
            end="\n\n",
        )
