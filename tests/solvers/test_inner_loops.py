"""The portable loop and the fused kernel against the plain loop. A CPU interprets the kernel."""

import functools
from types import SimpleNamespace

import jax
import jax.extend
import numpy as np
import pytest
import reference
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxsvm as js
from jaxsvm._runtime.device import unsupported_device
from jaxsvm._solvers.fused import solve_fused
from jaxsvm._solvers.portable import solve_portable
from jaxsvm._solvers.steps import FIRST_GROUP, SECOND_GROUP, Block, solve_plain

N, GROUPS = 64, np.array([FIRST_GROUP, SECOND_GROUP], np.int32)
LOOPS = {"fused": jax.jit(solve_fused), "portable": jax.jit(solve_portable)}


@pytest.fixture(params=LOOPS)
def loop(request):
    if request.param == "fused" and unsupported_device():
        pytest.skip("the fused kernel needs a Hopper card")
    return request.param


def data(seed, n=N):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    target = X[:, 0] * X[:, 1] + 0.5 * rng.normal(size=n)
    return X, np.sign(target), target


@functools.cache
def fitted(name, inner_loop):
    X, y, target = data(0)
    y, parameters = (target if name == "svr" else y), {"nu": 0.4} if name == "nu_svc" else {"C": 3}
    solver = js.SMO(tol=1e-5, inner_loop=inner_loop)
    model = getattr(js, f"fit_{name}")(js.RBF(1.0), X, y, solver=solver, **parameters)
    reference.assert_optimal(name, js.RBF(1.0), X, y, model.exact_coef, tol=1e-5, **parameters)
    return model


@pytest.mark.parametrize("name", ["svc", "svr", "nu_svc"])
def test_fits_agree_with_the_plain_loop(name, loop):
    model, plain = fitted(name, loop), fitted(name, "plain")
    Z = data(1)[0]
    values = [
        reference.expansion(m.kernel, m.rows, m.coef, Z) + m.intercept for m in (model, plain)
    ]
    np.testing.assert_allclose(*values, atol=1e-3)
    np.testing.assert_allclose(model.info.objective, plain.info.objective, rtol=1e-5)
    np.testing.assert_array_equal(model.support, plain.support)


@pytest.mark.parametrize("max_iter", [1, 70])
def test_a_fit_stops_at_max_iter(loop, max_iter):
    X, y, _ = data(0)
    model = js.fit_svc(js.RBF(1.0), X, y, 100, solver=js.SMO(1e-4, max_iter, inner_loop=loop))
    assert (model.info.status, model.info.n_iter) == (js.Status.MAX_ITER, max_iter)


def test_an_unknown_inner_loop_is_refused():
    with pytest.raises(ValueError, match="inner_loop must be one of.*portable.*'cuda'"):
        js.SMO(inner_loop="cuda")


MATRICES = {
    "rbf": lambda X: reference.gram(js.RBF(0.5), X),
    "flat": lambda X: reference.gram(js.RBF(1e-4), X),
    "uneven": lambda X: reference.gram(js.Polynomial(1.0, 1.0, 3), X * np.exp(X[:, :1])),
    "repeated": lambda X: reference.gram(js.Linear(), np.round(X)),
    "indefinite": lambda X: reference.gram(js.Sigmoid(2.0, -1.0), X),
    "zero": lambda X: np.zeros((N, N)),
}


def random_block(seed, kind, C, max_steps=5000):
    """A float32 block in two groups, with variables on bounds, between them and removed."""
    rng, (X, y, _) = np.random.default_rng(seed), data(seed)
    matrix = MATRICES[kind](X).astype(np.float32)
    bound = C * rng.choice([0.3, 1, 1, 1], N)
    bound[:5] = 0
    beta = y * np.minimum(bound, 1e3) * rng.choice([0, 0, 1, rng.random()], N)
    g, group = rng.uniform(-0.5, 0.5, N).astype(np.float32), rng.integers(2, size=N, dtype="int32")
    block = Block(
        g, np.diag(matrix), beta, np.where(y < 0, -bound, 0), np.where(y > 0, bound, 0),
        GROUPS[group], np.int32(2), np.float64(0.7), np.float32(0.01), np.int32(max_steps),
    )  # fmt: skip
    return matrix, block


def gap(block, beta, g):
    return max(
        g.max(where=own & (beta < block.upper), initial=-np.inf)
        - g.min(where=own & (beta > block.lower), initial=np.inf)
        for own in block.group == GROUPS[:, None]
    )


@pytest.mark.parametrize("kind", MATRICES)
def test_a_block_gains_and_stays_feasible(x64, loop, kind):
    largest = 1e6 if kind == "indefinite" else np.inf  # which would have no optimum
    for seed, C in enumerate([1e-12, 1e-3, 1, 1, 30, 1e4, largest]):
        for max_steps in (1, 66, 1000):
            matrix, block = random_block(seed, kind, C, max_steps)
            beta, steps = map(np.asarray, LOOPS[loop](matrix, block))
            change = beta - block.beta
            assert 1 <= steps <= max_steps
            assert np.all((block.lower <= beta) & (beta <= block.upper))
            assert (
                np.abs(np.bincount(block.group == SECOND_GROUP, change)).max()
                <= 1e-12 * np.abs(beta).sum()
            )
            assert change @ (block.gap * block.g - matrix @ change / 2) > 0


@pytest.mark.parametrize("kind", ["rbf", "flat", "indefinite", "zero"])
def test_a_block_closes_its_gap_with_variables_exactly_on_bounds(x64, loop, kind):
    for seed, C in enumerate([1e-6, 0.1, 1]):
        matrix, block = random_block(seed, kind, C)
        beta = np.asarray(LOOPS[loop](matrix, block)[0])
        # A variable that stopped just short of its bound would hold the gap open.
        assert gap(block, beta, block.g - matrix @ (beta - block.beta) / block.gap) < 0.0101


def test_a_solved_block_is_left_alone(x64, loop):
    matrix, block = random_block(0, "rbf", 1.0)
    beta, steps = LOOPS[loop](matrix, block._replace(tolerance=np.float32(1)))
    assert steps == 0
    np.testing.assert_array_equal(beta, block.beta)


def test_each_member_of_a_batch_is_solved_as_if_alone(x64, loop):
    members = [random_block(seed, "rbf", 1.0, limit) for seed, limit in enumerate([3, 200])]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    for member, beta, steps in zip(members, *jax.vmap(LOOPS[loop])(*batch), strict=True):
        alone, steps_alone = LOOPS[loop](*member)
        assert steps == steps_alone
        np.testing.assert_allclose(beta, alone, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_interpreted_kernel_takes_the_plain_loops_steps(x64, on_cpu, dtype):
    for seed in range(5):
        matrix, block = random_block(seed, "rbf", 3.0, max_steps=30)
        narrow = ("g", "diagonal", "tolerance")
        block = block._replace(**{name: getattr(block, name).astype(dtype) for name in narrow})
        fused, plain = (
            solve(matrix.astype(dtype), block) for solve in (LOOPS["fused"], jax.jit(solve_plain))
        )
        assert fused[1] == plain[1] == 30
        np.testing.assert_allclose(fused[0], plain[0], atol=1e4 * np.finfo(dtype).eps)


def compiling_for(name, platform="gpu"):
    device = AbstractDevice(device_kind=name, num_cores=None, platform=platform)
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_a_fused_step_has_two_reductions_and_stores_only_whole_vectors(x64):
    """scripts/gpu_ptx.py counts the same in the PTX. Threads would race to store one entry."""
    with compiling_for("NVIDIA H100 80GB HBM3"):
        program = jax.make_jaxpr(solve_fused)(*random_block(0, "rbf", 1.0))
    loops = [each for each in equations(program.jaxpr) if each.primitive.name == "while"]
    assert len(loops) == 2  # the kernel for a card, and the one that a CPU interprets
    for loop in loops:
        step = list(equations(loop.params["body_jaxpr"]))
        names = [each.primitive.name for each in step]
        assert sum(name.startswith(("reduce", "arg", "cum", "dot")) for name in names) == 2
        stored = [each.outvars[0].aval.shape for each in step if each.primitive.name == "swap"]
        assert stored == 3 * [(128,)]


def card(name, capability):
    return SimpleNamespace(platform="gpu", device_kind=name, compute_capability=capability)


@pytest.mark.parametrize(
    ("device", "is_supported"),
    [
        (card("Tesla T4", "7.5"), False),
        (card("NVIDIA L4", "8.9"), False),
        (card("AMD Instinct MI300X", "gfx942"), False),
        (SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"), False),
        (card("NVIDIA H200", "9.0"), True),
        (card("NVIDIA RTX PRO 6000", "12.0"), True),
    ],
    ids=lambda value: getattr(value, "device_kind", None),
)
def test_the_chosen_device_is_judged_and_not_the_first(device, is_supported, monkeypatch):
    verdict = None if is_supported else device.device_kind
    first = card("another card", "7.0" if is_supported else "9.0")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [device])
    assert unsupported_device() == verdict
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [first, device])
    with compiling_for(device.device_kind, device.platform):
        assert unsupported_device() == verdict
    monkeypatch.setattr(jax, "default_device", SimpleNamespace(value=device))
    assert unsupported_device() == verdict


@pytest.mark.parametrize(
    ("name", "platform"), [("Tesla T4", "gpu"), ("AMD Instinct MI300X", "gpu"), ("TPU v4", "tpu")]
)
def test_a_fused_fit_names_the_device_that_cannot_run_it(name, platform):
    X, y, _ = data(0)
    with (
        compiling_for(name, platform),
        pytest.raises(ValueError, match=f"Hopper.*{name}.*portable"),
    ):
        js.fit_svc(js.RBF(), X, y, solver=js.SMO(inner_loop="fused"))


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_only_a_cpu_interprets_the_kernel(x64, platform):
    """Even when tracing could not see the device, as in an export."""
    with jax.default_device("cpu"):
        traced = jax.jit(solve_fused).trace(*random_block(0, "rbf", 1.0))
    with pytest.raises((ValueError, NotImplementedError), match=platform):
        traced.lower(lowering_platforms=(platform,))
