"""Static checks of the package structure that docs/architecture.md describes."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "occ_lightning"
MAX_MODULES_PER_PACKAGE = 16
# A top-level package or module may import only from its layer and from later layers.
LAYERS = [
    {"cli", "__main__"},
    {"study", "bench"},
    {"training"},
    {"exporting"},
    {"models"},
    {"data", "metrics", "head"},
    {"functional", "loss"},
    {"ops"},
    {"codes"},
    {"tables"},
    {"outputs"},
    {"config", "files", "names", "tracing", "validation"},
]
# The package whose stored format a module of migrations/ converts, by the module name's prefix.
MIGRATION_OWNERS = {
    "data_": "data",
    "checkpoint_": "models",
    "study_": "study",
    "run_config": "models",
}
CLI_FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z{][\w.-]*")


def parse_modules(package_directory):
    """Return each module's AST by its relative name, such as `data.spec` or `data.__init__`."""
    modules = {}
    for path in sorted(package_directory.rglob("*.py")):
        name = ".".join(path.relative_to(package_directory).with_suffix("").parts)
        modules[name] = ast.parse(path.read_text(encoding="utf-8"))
    return modules


def list_imported_names(tree, parent_package):
    """Return the absolute dotted name of each import in `tree`, at any nesting depth."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent_package)
            names += [f"{source}.{alias.name}" for alias in node.names]
    return names


def resolve_module(relative_name, modules):
    """Return the module that `relative_name` refers to, or that it is an attribute of."""
    components = relative_name.split(".")
    for prefix in components, components[:-1]:
        for candidate in ".".join([*prefix, "__init__"]), ".".join(prefix):
            if candidate in modules:
                return candidate
    raise LookupError(f"Imported name {relative_name!r} does not resolve to a module")


def build_import_graph(package_directory):
    """Map each module to those it imports. The root `__init__` is lazy, so it is omitted."""
    modules = parse_modules(package_directory)
    root_name = package_directory.name
    graph = {}
    for module, tree in modules.items():
        if module == "__init__":
            continue
        parent_package = ".".join([root_name, *module.split(".")[:-1]])
        dependencies = {
            resolve_module(name.removeprefix(f"{root_name}."), modules)
            for name in list_imported_names(tree, parent_package)
            if name.startswith(f"{root_name}.")
        }
        graph[module] = dependencies - {module, "__init__"}
    return graph


def get_logical_path(module):
    """Return the components of `module`, with `migrations` replaced by the owning package."""
    components = module.split(".")
    if components[0] == "migrations":
        for prefix, owner in MIGRATION_OWNERS.items():
            if components[1].startswith(prefix):
                return [owner, *components[1:]]
    return components


def build_sibling_graph(import_graph):
    """Replace each edge with one between the two children of its endpoints' common package."""
    graph = defaultdict(set)
    for module, dependencies in import_graph.items():
        source_path = get_logical_path(module)
        for target_path in map(get_logical_path, dependencies):
            depth = 1
            while source_path[:depth] == target_path[:depth]:
                depth += 1
            graph[".".join(source_path[:depth])].add(".".join(target_path[:depth]))
    return graph


def find_cycle(graph):
    """Return one cycle of `graph` in import order, or an empty list if it has none."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def find_cli_flags(tree):
    """Return the CLI flags in the string literals of `tree`, including docstrings and f-strings."""
    flags = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            flags.update(CLI_FLAG_PATTERN.findall(ast.unparse(node)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            flags.update(CLI_FLAG_PATTERN.findall(node.value))
    return flags


def write_package(directory, sources):
    """Write a package named `sample` from a mapping of relative file paths to source code."""
    package_directory = directory / "sample"
    for relative_path, source in sources.items():
        path = package_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        (path.parent / "__init__.py").touch()
        path.write_text(source)
    return package_directory


@pytest.fixture(scope="module")
def modules():
    return parse_modules(PACKAGE_DIRECTORY)


@pytest.fixture(scope="module")
def import_graph():
    return build_import_graph(PACKAGE_DIRECTORY)


def test_modules_have_no_import_cycle(import_graph):
    cycle = find_cycle(import_graph)
    assert not cycle, " -> ".join(cycle)


def test_sibling_packages_have_no_import_cycle(import_graph):
    cycle = find_cycle(build_sibling_graph(import_graph))
    assert not cycle, " -> ".join(cycle)


def test_imports_follow_layer_order(import_graph):
    layer_indices = {name: index for index, layer in enumerate(LAYERS) for name in layer}

    def get_layer_index(module):
        top_level_name = get_logical_path(module)[0]
        assert top_level_name in layer_indices, f"Add {module} to LAYERS or MIGRATION_OWNERS"
        return layer_indices[top_level_name]

    upward_imports = [
        (module, dependency)
        for module, dependencies in import_graph.items()
        for dependency in sorted(dependencies)
        if get_layer_index(dependency) < get_layer_index(module)
    ]
    assert upward_imports == []


def test_modules_do_not_import_classes_from_lazy_root(modules):
    # The import graph omits the root `__init__`, so such an import could hide a cycle.
    root_imports = [
        (module, alias.name)
        for module, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module == PACKAGE_DIRECTORY.name
        for alias in node.names
        if not alias.name.startswith("_") and resolve_module(alias.name, modules) == "__init__"
    ]
    assert root_imports == []


def test_packages_do_not_exceed_module_limit():
    oversized_packages = {}
    for directory in {path.parent for path in PACKAGE_DIRECTORY.rglob("*.py")}:
        module_count = len(list(directory.glob("*.py")))
        if module_count > MAX_MODULES_PER_PACKAGE:
            oversized_packages[directory.name] = module_count
    assert oversized_packages == {}


def test_every_package_has_docstring(modules):
    init_modules = {".".join([*module.split(".")[:-1], "__init__"]) for module in modules}
    undocumented_modules = [
        module
        for module in sorted(init_modules)
        if module not in modules or not ast.get_docstring(modules[module])
    ]
    assert undocumented_modules == []


def test_library_strings_contain_no_cli_flags(modules):
    flags_by_module = {
        module: flags
        for module, tree in modules.items()
        if not module.startswith(("cli.", "bench.")) and (flags := find_cli_flags(tree))
    }
    assert flags_by_module == {}


@pytest.mark.parametrize(
    "source",
    [
        "import sample.first",
        "from sample import first",
        "from sample.first import value",
        "from . import first",
        "def load():\n    from sample.first import value",
        "if TYPE_CHECKING:\n    from sample.first import value",
    ],
)
def test_cycle_check_detects_each_import_form(tmp_path, source):
    sources = {"first.py": "from sample import second", "second.py": source}
    graph = build_import_graph(write_package(tmp_path, sources))
    assert set(find_cycle(graph)) == {"first", "second"}


def test_cycle_check_detects_name_imported_from_package_init(tmp_path):
    sources = {
        "inner/__init__.py": "from sample.inner import child",
        "inner/child.py": "from sample.inner import VALUE",
    }
    graph = build_import_graph(write_package(tmp_path, sources))
    assert set(find_cycle(graph)) == {"inner.__init__", "inner.child"}


def test_sibling_check_detects_package_cycle_without_module_cycle(tmp_path):
    sources = {
        "outer/left/high.py": "from sample.outer.right import low",
        "outer/left/low.py": "",
        "outer/right/high.py": "from sample.outer.left import low",
        "outer/right/low.py": "",
    }
    graph = build_import_graph(write_package(tmp_path, sources))
    assert find_cycle(graph) == []
    assert set(find_cycle(build_sibling_graph(graph))) == {"outer.left", "outer.right"}


@pytest.mark.parametrize(
    ("source", "has_flag"),
    [
        ("'set --data.label'", True),
        ("'pass `--overwrite`'", True),
        ("f'pass --{name}'", True),
        ("plot(linestyle='--')", False),
        ("'|---|---|'", False),
    ],
)
def test_flag_check_distinguishes_flags_from_dashes(source, has_flag):
    assert bool(find_cli_flags(ast.parse(source))) == has_flag
