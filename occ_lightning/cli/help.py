"""The `--help` output for the options that LightningCLI derives from class signatures."""

import argparse
import re
import shutil
from typing import Any

from jsonargparse import ArgumentParser, DefaultHelpFormatter

HELP_ALL_FLAG = "--help-all"
EXAMPLES = {
    "fit": "occ fit --data.source examples/voters.csv --data.label party",
    "validate": "occ validate --ckpt_path best",
    "test": "occ test --ckpt_path runs/version_0 --data.test_source new.csv",
    "predict": "occ predict --ckpt_path best --input examples/new_voters.csv",
    "export": "occ export --ckpt_path best --output model.onnx --top_k 3",
    "compare": "occ compare --data.source examples/voters.csv --data.label party",
}
# A group's title, by the top-level config key of its options.
_GROUP_TITLES = {
    "model": "model",
    "data": "data",
    "trainer": "Lightning's Trainer",
    "optimizer": "optimizer",
    "lr_scheduler": "scheduler",
    "ckpt_path": "checkpoint",
}
# Replacements for library descriptions that are long, or state defaults that `occ` overrides.
_DESCRIPTIONS = {
    "help": f"Show this help. {HELP_ALL_FLAG} adds all of Lightning's options.",
    "config": "A YAML file of options. Later flags override it.",
    "print_config": "Print the options as YAML, and exit.",
    "ckpt_path": "A checkpoint, a run directory, or best or last for the newest run's.",
    "seed_everything": "Seeds the weights, shuffling and augmentation.",
    "monitor": "The validation metric that selects the best epoch: error, ce or mse. By default ce "
    "for a table or timm backbone, and otherwise error.",
    "test": "Whether to test best.ckpt after training.",
    "overwrite": "Replace a file that is not an earlier output. An input is never replaced.",
    "optimizer": "A torch optimizer, such as SGD, instead of AdamW and its schedule.",
    "lr_scheduler": "A torch scheduler for --optimizer, stepped once per epoch.",
    "trainer.max_epochs": "By default, derived from the number of training rows.",
    "trainer.max_steps": "The maximum number of steps. By default, unlimited.",
    "trainer.devices": "The number of devices, or their indices.",
    "trainer.accelerator": "cpu, gpu, mps or auto.",
    "trainer.precision": "32-true (the default), bf16-mixed, 16-mixed, ...",
    "trainer.default_root_dir": "The parent directory of the run directories.",
    "trainer.logger": "A logger, or false for none. By default, metrics.csv in the run directory.",
    "trainer.enable_checkpointing": "Must be true, since a fit's result is its best.ckpt.",
}
_INFERENCE_DESCRIPTIONS = {
    "data.source": "The training data's path, if it has moved. By default, as in training.",
    "model.decoder": "likelihood, median, euclidean or hamming. By default, as in training.",
}
_HIDDEN_OPTIONS = ("model", "data", "trainer", "weights_only", "verbose", "return_predictions")
_FIT_OPTIONS = ("seed_everything", "monitor", "test", "optimizer", "lr_scheduler")
_DEVICE_OPTIONS = ("trainer.accelerator", "trainer.precision")
_DURATION_OPTIONS = ("trainer.max_epochs", "trainer.max_steps")
_RUNTIME_OPTIONS = (*_DEVICE_OPTIONS, "trainer.devices", "trainer.default_root_dir")
_EVALUATION_OPTIONS = ("model.decoder", *_RUNTIME_OPTIONS)
# The model, data and trainer options that each inference subcommand uses.
_INFERENCE_OPTIONS = {
    "validate": (*_EVALUATION_OPTIONS, "data.source"),
    "test": (
        *_EVALUATION_OPTIONS,
        "data.source",
        "data.test_source",
        "data.header",
        "data.handwriting",
    ),
    "export": ("model.decoder", "trainer.default_root_dir"),
    "predict": (*_EVALUATION_OPTIONS, "data.id", "data.header"),
}
_GRID_OPTIONS = ("model.codebook", "model.num_outputs", "model.loss", "model.activation")


class HelpFormatter(DefaultHelpFormatter):
    """Lists the options that `command` uses, with their defaults and without their types."""

    command, show_all = "fit", False

    @classmethod
    def from_command(cls, command: str, show_all: bool) -> type[HelpFormatter]:
        """Return a subclass for `command`, since parsers take a formatter class."""
        return type(cls.__name__, (cls,), {"command": command, "show_all": show_all})

    def __init__(self, prog: str, **options: Any) -> None:
        width = max(shutil.get_terminal_size().columns, 80)
        super().__init__(prog, **{"max_help_position": 27, "width": width} | options)

    def add_argument(self, action: argparse.Action) -> None:
        is_visible = is_option_visible(action.dest, self.command, self.show_all)
        if not is_visible or action.help == argparse.SUPPRESS:
            return
        overrides = _INFERENCE_DESCRIPTIONS if self.command in _INFERENCE_OPTIONS else {}
        text = (_DESCRIPTIONS | overrides).get(action.dest) or _strip_markup(action.help or "")
        if type(action.default) in (bool, int, float, str) and action.default != argparse.SUPPRESS:
            text = re.sub(r"\s*Default: \S+$", "", text)
            text += "" if "By default" in text else f" (default: {str(action.default).lower()})"
        flags = [flag for flag in action.option_strings if flag.lstrip("-") in (action.dest, "h")]
        # Use a plain `argparse.Action`, to which jsonargparse appends no type or default.
        argparse.HelpFormatter.add_argument(self, argparse.Action(flags, action.dest, 0, help=text))

    def _expand_help(self, action: argparse.Action) -> str:
        return (action.help or "").replace("%%", "%")


def set_group_titles(parser: ArgumentParser) -> None:
    """Replace the class docstrings that jsonargparse uses as group titles and descriptions."""
    for group in (parser.groups or {}).values():
        keys = [action.dest.partition(".")[0] for action in group._group_actions]
        group.title = next(filter(None, map(_GROUP_TITLES.get, keys)), group.title)
        group.description = None


def is_option_visible(option: str, command: str, show_all: bool) -> bool:
    """Return whether the help of `command` lists `option`.

    Every subcommand accepts a run's config.yaml, and therefore more options than it uses.
    """
    if option in _HIDDEN_OPTIONS or option.endswith(".help"):
        return False
    if command in _INFERENCE_OPTIONS:
        is_grouped = "." in option
        return option in _INFERENCE_OPTIONS[command] if is_grouped else option not in _FIT_OPTIONS
    if command == "compare" and option in (*_GRID_OPTIONS, "seed_everything"):
        return False
    if option.startswith("trainer.") and not show_all:
        runtime_options = _RUNTIME_OPTIONS if command == "fit" else _DEVICE_OPTIONS
        return option in (*_DURATION_OPTIONS, *runtime_options)
    return True


def _strip_markup(text: str) -> str:
    return re.sub(r":[\w:]+:`~?([^`]*)`", r"\1", " ".join(text.split())).replace("`", "")
