"""Each layer imports only from the layers above it, and the core needs only jax and NumPy."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsvm as js

LAYERS = [
    {"_core", "_status"},
    {"_kernels"},
    {"_gram"},
    {"_dual"},
    {"_free_system"},
    {"_solvers", "_implicit"},  # neither knows the other
    {"_machines"},
    {"_selection"},
    {"_estimators"},
    {"_search", "_files"},
    {"plot", "_cli"},
    {"__init__", "__main__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PACKAGE = Path(js.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
HEAVY = {"sklearn", "scipy", "optax", "matplotlib", "tqdm"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_upwards(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for library, *inner in imports(path):
        if library != "jaxsvm":
            private = {part for part in inner if part.startswith("_")}
            assert private <= {"_safe_indexing"}  # documented as public, despite its name
            assert library not in HEAVY or DEPTH[layer] > DEPTH["_machines"]
        elif inner and inner[0] in DEPTH:
            assert inner[0] == layer or DEPTH[inner[0]] < DEPTH[layer], f"imports {inner[0]}"
        elif inner != ["__version__"]:
            assert DEPTH[layer] >= DEPTH["_cli"], "imports the public package"


def test_importing_loads_nothing_heavy_and_leaves_the_64_bit_flag_off():
    code = "import sys, jax, jaxsvm; assert not jax.config.jax_enable_x64; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxsvm._machines.fit" in loaded and not HEAVY.intersection(loaded)


@pytest.mark.parametrize("name", js.__all__)
def test_public_names_load_and_have_docstrings(name):
    # A dataclass without a docstring is given its signature as one.
    assert not getattr(js, name).__doc__.startswith(f"{name}(")


def test_the_package_ships_its_types():
    assert (PACKAGE / "py.typed").exists()
