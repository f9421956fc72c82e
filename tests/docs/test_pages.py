"""The documentation's links, API reference and public docstrings match the code."""

import inspect
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import docstring_parser
import pytest

import occ_lightning

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The parameter list that docs/api.md shows for each public callable, by dotted name.
DOCUMENTED_SIGNATURES = dict(re.findall(r"`([\w.]+)\((.*?)\)`", (ROOT / "docs/api.md").read_text()))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolve_public_name(name):
    return reduce(getattr, name.split("."), occ_lightning)


def get_parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def list_docstrings(function):
    """Return the docstring of `function` and, for a class, that of its `__init__`."""
    owners = [function, function.__init__] if inspect.isclass(function) else [function]
    return [owner.__doc__ or "" for owner in owners]


def parse_docstring(text):
    return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target), target


@pytest.mark.parametrize("name", DOCUMENTED_SIGNATURES)
def test_api_reference_defaults_match_signature(name):
    actual_parameters = get_parameters(resolve_public_name(name))
    documented_parameters = get_parameters(eval(f"lambda {DOCUMENTED_SIGNATURES[name]}: None"))
    for index, documented in enumerate(documented_parameters.values()):
        if documented.default is documented.empty:
            continue
        actual = actual_parameters[documented.name]
        assert actual.default == documented.default
        assert actual.kind == documented.kind
        if actual.kind is not actual.KEYWORD_ONLY:
            assert list(actual_parameters)[index] == documented.name


@pytest.mark.parametrize("name", occ_lightning.__all__)
def test_api_reference_lists_every_exported_name(name):
    exported = resolve_public_name(name)
    exported_names = {name}
    if inspect.ismodule(exported):
        exported_names = {f"{name}.{member}" for member in exported.__all__}
    result_types = {"training.Run", "study.Findings"}  # Users do not construct these.
    assert exported_names - result_types <= DOCUMENTED_SIGNATURES.keys()


@pytest.mark.parametrize("name", DOCUMENTED_SIGNATURES)
def test_public_docstring_describes_every_parameter(name):
    function = resolve_public_name(name)
    described_names = {
        parameter.arg_name.lstrip("*")
        for text in list_docstrings(function)
        for parameter in parse_docstring(text).params
        if parameter.description
    }
    assert get_parameters(function).keys() - described_names == set()


@pytest.mark.parametrize("name", DOCUMENTED_SIGNATURES)
def test_public_docstring_describes_return_value(name):
    function = resolve_public_name(name)
    if inspect.isclass(function) or inspect.signature(function).return_annotation in (None, "None"):
        return
    returns_section = parse_docstring(function.__doc__).returns
    assert returns_section is not None
    assert returns_section.description


@pytest.mark.parametrize("name", DOCUMENTED_SIGNATURES)
def test_public_docstring_has_example(name):
    assert ">>> " in "\n".join(list_docstrings(resolve_public_name(name)))


@pytest.mark.slow
def test_mypy_rejects_misspelled_import_and_literal():
    program = "from occ_lightning import CodeLoss, CodeLos; CodeLoss(loss='cee')"
    flags = ["--config-file=", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *flags, "-c", program]
    output = subprocess.run(command, cwd=ROOT, text=True, capture_output=True).stdout
    assert 'no attribute "CodeLos"' in output
    assert "Literal['cee']" in output
