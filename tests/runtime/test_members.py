"""Members of a `vmap` that run side by side, as on a GPU: their branches and their memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxsvm as js
from jaxsvm._runtime import device, members
from jaxsvm._solvers import lanes

T4 = AbstractMesh((), (), abstract_device=AbstractDevice("Tesla T4", None, "gpu"))


@pytest.fixture
def side_by_side(monkeypatch):
    """A GPU's route, at small sizes."""
    monkeypatch.setattr(device, "_CPU", device._GPU._replace(working_set=64, exact_rows=32))
    yield
    jax.clear_caches()  # of programs that were traced at these sizes


@pytest.mark.parametrize("flags", [[[0, 0], [0, 0]], [[0, 1], [0, 0]], [[1, 1], [1, 1]]])
def test_only_the_members_that_need_a_branch_take_it(flags):
    taken = {"rare": [], "usual": []}

    def noted(name, x):
        jax.debug.callback(lambda x: taken[name].append(float(x)), x)
        return x

    def one(flag, x):
        return members.either(flag, lambda: -noted("rare", x), lambda: 2 * noted("usual", x))

    flags, x = np.array(flags, bool), np.arange(1.0, 5).reshape(2, 2)
    with use_abstract_mesh(T4):
        assert np.array_equal(jax.vmap(jax.vmap(one))(flags, x), np.where(flags, -x, 2 * x))
    jax.effects_barrier()
    assert sorted(taken["rare"]) == x[flags].tolist() and bool(taken["usual"]) == (not flags.all())


@pytest.mark.parametrize(("n", "n_lanes"), [(1, 4), (5, 1), (4, 4), (7, 3)])
def test_chunks_of_members_come_back_in_order(n, n_lanes):
    x = jnp.arange(2.0 * n).reshape(n, 2)
    assert np.array_equal(members.map_members(jnp.cumsum, x, n_lanes), np.cumsum(x, axis=1))


def test_a_batch_holds_no_float64_matrix_for_each_member():
    def fits(X, y, Cs):
        solver = js.SMO(cache_size=4000)
        return jax.vmap(lambda C: js.fit_svc(js.RBF(0.1), X, y, C, solver=solver).coef)(Cs)

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(3000, 50), (3000,), (7,)])
    with use_abstract_mesh(T4):
        text = jax.jit(fits).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "tensor<7x1024x1024xf32>" in text and "tensor<3000x3000xf64>" in text
    assert not any(f"tensor<7x{shape}xf64>" in text for shape in ["3000x3000", "3000x1024"])
    assert "tensor<7x256x256xf64>" not in text and "tensor<7x3000x50xf64>" not in text


def test_slices_are_short_and_the_last_lanes_go_on_alone(side_by_side, monkeypatch, x64):
    monkeypatch.setattr(lanes, "_SLICES_TO_REPACK", 2)
    monkeypatch.setattr(lanes, "_SLICE", 1.0)
    calls, advance = [], lanes._advance

    def noted(*args):
        calls.append(len(args[-1].phase[0]))
        return advance(*args)

    monkeypatch.setattr(lanes, "_advance", noted)
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(5), 210)
    X = rng.normal(size=(len(y), 2)) + 9 * np.maximum(y, 1)[:, None]  # only two classes overlap
    coef = np.asarray(js.fit_multiclass(js.RBF(0.5), X, y, 100.0).coef)
    assert calls[0] == 10 and calls[-1] <= 2, calls
    for first, second in ((0, 1), (1, 2), (3, 4)):
        rows, signs = np.isin(y, (first, second)), np.where(y == first, 1, -1)
        pair = np.where(signs > 0, coef[second - 1], coef[first])
        reference.assert_optimal("svc", js.RBF(0.5), X[rows], signs[rows], pair[rows], C=100.0)
