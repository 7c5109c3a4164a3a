"""Each layer imports only from the layers above it, and the core loads nothing heavy."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxsvm as js

LAYERS = [
    {"_runtime"},
    {"_kernels"},
    {"_gram"},
    {"_qp"},
    {"_solvers"},
    {"_fit"},
    {"_sklearn"},
    {"_files"},
    {"plot", "_cli"},
    {"__init__", "__main__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PACKAGE = Path(js.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
HEAVY = {"sklearn", "scipy", "optax", "matplotlib", "tqdm"}
SEARCHES = [*sorted(PACKAGE.glob("_sklearn/grid*.py")), PACKAGE / "_sklearn/gradient_search.py"]


def parsed(path):
    return ast.parse(path.read_text("utf-8"))


def imports(node, is_deferred=False):
    """Each imported name in parts, with whether a function holds the statement."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.split("."), is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"line {node.lineno} has a relative import"
        yield from (([*node.module.split("."), alias.name], is_deferred) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, is_deferred or isinstance(node, ast.FunctionDef))


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_upwards(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    is_core = DEPTH[layer] <= DEPTH["_fit"]
    for (library, *inner), is_deferred in imports(parsed(path)):
        if library != "jaxsvm":
            private = {part for part in inner if part.startswith("_")}
            assert private <= {"_safe_indexing"}  # documented as public, despite its name
            if is_core and library in HEAVY:
                assert library == "scipy" and is_deferred, f"imports {library}"
        elif inner and inner[0] in DEPTH:
            assert inner[0] == layer or DEPTH[inner[0]] < DEPTH[layer], f"imports {inner[0]}"
        elif inner != ["__version__"]:
            assert DEPTH[layer] >= DEPTH["_cli"], "imports the public package"


@pytest.fixture(scope="module")
def private_members():
    """The private methods and attributes of our five estimators, once they have been used."""
    X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1]
    names = set()
    for kind in (js.SVC, js.NuSVC, js.SVR, js.NuSVR, js.OneClassSVM):
        for kernel in ("rbf", lambda X, Z: np.asarray(X) @ np.asarray(Z).T):
            fitted = kind(kernel=kernel).fit(X, y)
            fitted.predict(X)
            names.update(dir(fitted))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("path", SEARCHES, ids=lambda path: path.name)
def test_searches_touch_no_private_member_of_an_estimator(path, private_members):
    assert len(private_members) > 10
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            assert node.attr not in private_members, f"line {node.lineno}"
        elif isinstance(node, ast.Constant):  # as in getattr(svm, "_name")
            assert node.value not in private_members, f"line {node.lineno}"


def test_importing_loads_nothing_heavy_and_leaves_the_64_bit_flag_off():
    code = "import sys, jax, jaxsvm; assert not jax.config.jax_enable_x64; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxsvm._fit.functions" in loaded and not HEAVY.intersection(loaded)


@pytest.mark.parametrize("name", js.__all__)
def test_public_names_load_and_have_docstrings(name):
    # A dataclass without a docstring is given its signature as one.
    assert not getattr(js, name).__doc__.startswith(f"{name}(")


def test_the_package_ships_its_types():
    assert (PACKAGE / "py.typed").exists()
