"""The command line prints backticked argument names as the running subcommand's flags."""

from pathlib import Path

import pytest

from occ_lightning import ClassificationDataModule
from occ_lightning.cli.config_cli import ConfigCLI
from occ_lightning.cli.parser import active_flags, replace_names_with_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `test_source`", "set --data.test_source"),
        ("`data.test_source` differs", "--data.test_source differs"),
        ("`max_epochs` or `overwrite`", "--trainer.max_epochs or --overwrite"),
        ("`handwriting`", "--handwriting"),
        ("`data.handwriting`", "--data.handwriting"),
        ("`no_compile`", "--no-compile"),
        ("`features` and `model.test_source`", "`features` and `model.test_source`"),
        ("overwrite test_source", "overwrite test_source"),
    ],
)
def test_backticked_option_names_become_flags(message, expected):
    flags = ["--handwriting", "--data.handwriting", "--data.test_source", "--trainer.max_epochs"]
    with active_flags.set([*flags, "--overwrite", "--no-compile"]):
        assert replace_names_with_flags(message) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["fit"], "--data.test_source --model.lr `out`"),
        (["fit", "--model=helpers.user_code.Scaled"], "--data.test_source --model.lr `out`"),
        (["compare"], "--data.test_source --model.lr --out"),
    ],
)
def test_library_error_uses_the_flags_of_the_subcommand(occ, monkeypatch, arguments, expected):
    def raise_error(*args, **kwargs):
        raise ValueError("`test_source` `lr` `out`")

    monkeypatch.setattr(ConfigCLI, "before_instantiate_classes", raise_error)
    assert occ(*arguments, fails=True) == f"occ: error: {expected}\n"


@pytest.mark.parametrize(
    ("command", "flag"), [(["codes", "4", "--codebook=binary"], "--save"), (["bench"], "--json")]
)
def test_argparse_subcommands_use_their_flags(occ, command, flag):
    Path("notes.txt").write_text("user content")
    error = occ(*command, f"{flag}=notes.txt", fails=True)
    assert f"{flag} notes.txt exists" in error
    assert error.endswith("or set --overwrite\n")


def test_data_summary_uses_flags(occ, monkeypatch):
    Path("train.csv").write_text("x,label\n" + "".join(f"{i % 7},{i % 2}\n" for i in range(40)))
    monkeypatch.setattr(ClassificationDataModule, "describe", lambda self: "Set `val_size`.")
    output = occ("fit", "--data.source=train.csv", "--trainer.max_steps=1")
    assert "Data:  Set --data.val_size.\n" in output
