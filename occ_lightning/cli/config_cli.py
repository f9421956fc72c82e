"""The LightningCLI base class of the subcommands that train or load a model."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any, cast

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from occ_lightning.cli.config_parser import ConfigParser
from occ_lightning.cli.help import (
    EXAMPLES,
    HELP_ALL_FLAG,
    HelpFormatter,
    is_option_visible,
    set_group_titles,
)
from occ_lightning.cli.lists import normalize_list_arguments
from occ_lightning.cli.parser import SUBCOMMANDS, UsageError, active_flags, get_flags
from occ_lightning.codes import CODE_NAMES
from occ_lightning.data import COLUMN_LISTS, NAMED_SOURCES, ClassificationDataModule
from occ_lightning.migrations.run_config import find_obsolete_options
from occ_lightning.models import CodeClassifier
from occ_lightning.training.trainer import TRAINER_DEFAULTS, suppress_lightning_messages
from occ_lightning.validation import filter_init_arguments, validate_seed

_GROUPS = ("model", "data", "trainer")
_PATH_OPTIONS = {"codebook", "source", "val_source", "test_source"}
_COLUMN_FLAGS = [f"--data.{name}" for name in COLUMN_LISTS]


class ConfigCLI(LightningCLI):
    """A LightningCLI that distinguishes explicit options from defaults.

    Args:
        command: The subcommand of `occ` to parse.
        model_class: `CodeClassifier` or a subclass.
        datamodule_class: `ClassificationDataModule` or a subclass.
        args: The command-line arguments, or a config.
        options: Other arguments of `LightningCLI`.

    Attributes:
        options: The subcommand's options, including defaults.
        explicit_options: `options` without the defaults of the model, data, Trainer and seed.
        flag_counts: The occurrences of each flag on the command line, excluding config files.
    """

    parser: ConfigParser
    list_flags: Sequence[str] = (
        *_COLUMN_FLAGS,
        "--data.classes",
        "--data.image_size",
        "--model.channels",
        "--model.hidden",
        "--model.input_shape",
        "--model.class_weight",
    )

    def __init__(
        self,
        command: str | None,
        model_class: type[CodeClassifier] = CodeClassifier,
        datamodule_class: type[ClassificationDataModule] = ClassificationDataModule,
        *,
        args: Any,
        **options: Any,
    ) -> None:
        argv = args if isinstance(args, list) else []
        self.command = command or "fit"
        self.flag_counts = Counter(argument.partition("=")[0] for argument in argv)
        # Subclass mode nests a group's options under `init_args`, so it is enabled only for groups
        # that name a class. It determines the parser's structure, and must be known before parsing.
        subclass_groups = set(_find_subclass_groups(argv) if argv else _find_class_paths(args))
        if HELP_ALL_FLAG in argv:
            args = ["--help" if argument == HELP_ALL_FLAG else argument for argument in argv]
        parser_kwargs: dict[str, Any] = {
            "prog": f"occ {command}",
            "usage": f"occ {self.command} [--config FILE] [--OPTION VALUE ...]",
            "description": SUBCOMMANDS[self.command].description,
            "epilog": f"example: {EXAMPLES[self.command]}",
            "formatter_class": HelpFormatter.from_command(self.command, HELP_ALL_FLAG in argv),
        }
        if options.get("run", True):
            parser_kwargs = parser_kwargs | {
                "prog": "occ",
                "usage": None,
                self.command: parser_kwargs,
            }
        defaults: dict[str, Any] = {
            "seed_everything_default": 0,
            "parser_class": ConfigParser,
            "parser_kwargs": parser_kwargs,
            "subclass_mode_model": "model" in subclass_groups,
            "subclass_mode_data": "data" in subclass_groups,
            "save_config_callback": None,
            "load_from_checkpoint_support": False,
        }
        options["trainer_defaults"] = TRAINER_DEFAULTS | (options.get("trainer_defaults") or {})
        with suppress_lightning_messages():
            super().__init__(model_class, datamodule_class, args=args, **(defaults | options))

    def setup_parser(self, add_subcommands: bool, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(add_subcommands, *args, **kwargs)
        self.command_parser = cast(
            ConfigParser, self._parser(self.command if add_subcommands else None)
        )
        set_group_titles(self.command_parser)
        # In subclass mode, these flags are accepted but not registered as actions.
        model_flags = [f"--model.{name}" for name in signature(CodeClassifier).parameters]
        data_flags = [f"--data.{name}" for name in signature(ClassificationDataModule).parameters]
        active_flags.set([*get_flags(self.command_parser), *model_flags, *data_flags])
        names = (flag.removeprefix("--") for flag in active_flags.get())
        self.parser.option_names = self.command_parser.option_names = [
            name for name in names if is_option_visible(name, self.command, show_all=True)
        ]

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the model, data and Trainer groups, in the order of help and instantiation."""
        parser.add_lightning_class_args(self.model_class, "model", self.subclass_mode_model)  # type: ignore[arg-type]
        parser.add_lightning_class_args(self.datamodule_class, "data", self.subclass_mode_data)  # type: ignore[arg-type]
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults(
            {
                f"trainer.{name}": value
                for name, value in self.trainer_defaults.items()
                if name != "callbacks"
            }
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse `args` without defaults to obtain `explicit_options`, then add the defaults."""
        defaults = self.command_parser.get_defaults()
        # Groups that a subclass adds may need their defaults to pass validation.
        initial = defaults.clone()
        for key in *_GROUPS, "seed_everything", "config", "ckpt_path":
            initial.pop(key, None)
        if parser is not self.command_parser:
            initial = Namespace({self.command: initial} if self.command in self.flag_counts else {})
        parse: Any = parser.parse_object
        if isinstance(args, list):
            parse = parser.parse_args
            args = normalize_list_arguments(args, self.list_flags, _COLUMN_FLAGS)
        try:
            # `--print_config` exits during parsing, and its output includes the defaults.
            self.config = parse(args, initial, defaults="--print_config" in self.flag_counts)
        except UnicodeDecodeError as error:
            raise UsageError(f"--config must be a UTF-8 text file: {error}") from error
        self.options = self.config.get(self.command, self.config)
        self.explicit_options = self.options.clone()
        _add_defaults(self.options, defaults)
        if self.options.seed_everything is True:  # Lightning would use the seed 0.
            seed = os.environ.get("PL_GLOBAL_SEED", random.getrandbits(32))
            self.options.seed_everything = int(seed)
        elif self.options.seed_everything is not False:
            validate_seed(self.options.seed_everything, "seed_everything")

    def before_instantiate_classes(self) -> None:
        """Migrate a config.yaml of release 0.1.0."""
        for name in find_obsolete_options(self.options.model, self._get_input_shape):
            self.options.model[name] = self.explicit_options[f"model.{name}"] = None

    def _get_input_shape(self) -> Sequence[int]:
        values = self.options.data.get("init_args", self.options.data)
        values = filter_init_arguments(ClassificationDataModule, values)
        data_options = self.get_arguments("data", values, explicit_only=False)
        return ClassificationDataModule(**data_options).spec.input_shape

    @property
    def config_files(self) -> list[Path]:
        return [Path(config.absolute) for config in self.options.config or ()]

    def get_arguments(
        self, group: str, values: Mapping[str, Any], explicit_only: bool
    ) -> dict[str, Any]:
        """Return the non-None `values` of `group`, with their paths resolved.

        With `explicit_only`, omit the values that come from defaults.
        """
        explicit = self.explicit_options.get(group) or Namespace()
        explicit = explicit.get("init_args", explicit)
        return {
            name: self.resolve_path(value) if name in _PATH_OPTIONS else value
            for name, value in values.items()
            if value is not None
            and not name.startswith("__")
            and (name in explicit or not explicit_only)
        }

    def resolve_path(self, value: Any) -> Any:
        """Resolve `value` against the working directory, then each config file's directory.

        Return registered names, objects and nonexistent paths unchanged.
        """
        if value in (*CODE_NAMES, *NAMED_SOURCES) or not isinstance(value, str | Path):
            return value
        directories = [Path.cwd(), *(config.parent for config in self.config_files)]
        candidates = (directory / value for directory in directories)
        return next((str(path) for path in candidates if path.exists()), value)


def _add_defaults(options: Namespace, defaults: Namespace) -> None:
    for key, default in vars(defaults).items():
        value = vars(options).setdefault(key, default)
        if key in _GROUPS and isinstance(default, Namespace):
            options[key] = Namespace(**(vars(default) | vars(value)))


def _find_subclass_groups(argv: list[str]) -> Iterator[str]:
    """Yield each group for which `argv`, or a config that it names, specifies a class."""
    for argument, next_argument in zip(argv, [*argv[1:], ""], strict=True):
        flag, separator, value = argument.partition("=")
        value = value if separator else next_argument
        group, _, key = flag.lstrip("-").partition(".")
        if key.startswith(("class_path", "init_args")):
            yield group
        elif flag in ("--config", "-c", "--model", "--data"):
            with suppress(OSError, ValueError, yaml.YAMLError):  # The parser reports these later.
                config = yaml.safe_load(Path(value).read_text() if os.path.isfile(value) else value)  # noqa: PTH113
                is_whole_config = group in ("config", "c")
                yield from _find_class_paths(config if is_whole_config else {group: config})


def _find_class_paths(config: Any) -> Iterator[str]:
    """Yield "model" and "data" where `config`, or a subcommand in it, specifies their class."""
    for key, value in config.items() if isinstance(config, dict) else ():
        names_class = isinstance(value, str) or (isinstance(value, dict) and "class_path" in value)
        if key in SUBCOMMANDS:
            yield from _find_class_paths(value)
        elif key in ("model", "data") and names_class:
            yield key
