"""The `jaxsvm` command, against LIBSVM itself."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_cases import FOUR, GUESSES, TARGET, TWO, X, Z, write
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.model_selection import cross_val_predict, cross_val_score

import jaxsvm as js
from jaxsvm._cli.options import parse
from jaxsvm._cli.problem import folds, read_problem


def libsvm_predictions(data, model):
    model = svmutil.svm_load_model(model) if isinstance(model, str) else model
    return svmutil.svm_predict(*svmutil.svm_read_problem(data), model, "-q")[0]


def libsvm_model(flags):
    return svmutil.svm_train(*svmutil.svm_read_problem("train"), f"-q {flags}")


@pytest.mark.parametrize(
    ("flags", "y"),
    [
        ("", TWO),
        ("-c 8 -g 2 -w-1 0.1 -w1 3 -h 0 -m 50 -b 0", TWO),
        ("-c 1000 -g 1", FOUR),
        ("-s 0 -n 0 -p -1 -d -1", TWO),
        ("-s 2 -c 0", TWO),
        ("-s 1 -n 0.3", TWO),
        ("-s 2 -n 0.2", TWO),
        ("-s 3 -p 0.2 -c 2", TARGET),
        ("-s 4 -n 0.4", TARGET),
        ("-t 1 -d 2 -r -1e-1", TWO),
    ],
)
def test_train_and_predict_give_libsvms_results(flags, y, run, capsys):
    write("train", X, y)
    assert run(f"train -q -e 1e-7 {flags} train") == ("", "")
    printed = run("predict test train.model out").out
    predicted, theirs = np.loadtxt("out"), libsvm_model(f"-e 1e-7 {flags}")
    assert_allclose(predicted, libsvm_predictions("test", "train.model"), atol=1e-10)
    assert_allclose(predicted, libsvm_predictions("test", theirs), atol=1e-4)
    capsys.readouterr()
    svmutil.svm_predict(*svmutil.svm_read_problem("test"), svmutil.svm_load_model("train.model"))
    assert printed == capsys.readouterr().out


@pytest.mark.parametrize(
    ("train_indices", "test_indices"),
    [
        ((1, 2, 3), (1, 2)),
        ((1, 2, 3), (1, 2, 2_000_000_000)),
        ((0, 1, 2), (0, 1, 2)),
        ((0, 1, 2), (1, 2)),
        ((1, 2, 3), (0, 1, 2)),
        ((2, 5, 2_000_000_000), (1, 5, 2_000_000_000)),
    ],
)
def test_columns_never_shift(train_indices, test_indices, run):
    write("train", X, TARGET, train_indices)
    write("test", Z[:, : len(test_indices)], GUESSES, test_indices)
    flags = "-s 3 -e 1e-7" + " -g 0.5" * (train_indices[-1] > 3)
    run(f"train {flags} train")
    warning = run("predict test train.model out").err
    assert_allclose(np.loadtxt("out"), libsvm_predictions("test", libsvm_model(flags)), atol=1e-4)
    assert ("uses the index 0" in warning) == (test_indices[0] < 1 <= train_indices[0])


def test_the_ways_that_files_are_saved_change_nothing(run):
    run("train train")
    text, expected = Path("train").read_text(), Path("train.model").read_bytes()
    for name, content in {
        "windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "noted": ("# größe\n\n" + text.replace("\n", " # note\n\n")).encode("latin-1"),
        "tabs": text.replace(" ", "\t").rstrip().encode(),
        "packed.gz": gzip.compress(text.encode()),
    }.items():
        Path(name).write_bytes(content)
        run(f"train {name}")
        assert Path(f"{name}.model").read_bytes() == expected


def test_other_kernels_are_saved_in_the_native_format(run):
    def anova(A, B):
        return np.exp(-0.5 * (A[:, None] - B) ** 2).sum(axis=2) ** 2

    write("train", X, TWO, (0, 1, 2))
    write("test", np.column_stack([Z, Z[:, 0]]), GUESSES, (0, 1, 2, 7))
    assert "jaxsvm's format" in run("train -t anova -d 2 -e 1e-7 train").out
    assert "outside the model's 0 to 2 are ignored" in run("predict test train.model out").err
    expected = svm.SVC(kernel=anova, tol=1e-7).fit(X, TWO)
    assert_array_equal(np.loadtxt("out"), expected.predict(Z))
    assert_allclose(
        js.load("train.model").decision_function(Z), expected.decision_function(Z), atol=1e-4
    )


def test_predict_reads_a_model_saved_from_python(run):
    js.save(model := js.SVC().fit(X, TWO), "saved")
    run("predict test saved out")
    assert_array_equal(np.loadtxt("out"), model.predict(Z))
    write("test", Z, GUESSES, (0, 1, 2))
    assert "Add --zero-based" in run("predict test saved zero", 1).err
    run("predict --zero-based test saved zero")
    assert_array_equal(np.loadtxt("zero"), model.predict(Z))


def test_cross_validation_and_search_match_scikit_learn_on_the_same_folds(run):
    cv = folds(read_problem(parse(["train", "train"])), 3)
    assert [len(test) for _, test in cv.split()] == [16, 16, 16]
    accuracy = np.mean(cross_val_predict(svm.SVC(gamma=1 / 3), X, TWO, cv=cv) == TWO)
    assert run("train -v 3 train").out == f"Cross Validation Accuracy = {100 * accuracy:g}%\n"
    assert not Path("train.model").exists()

    *table, best, score = run("search -v 3 -log2c -3,3,3 -log2g 1,-3,-4 train").out.splitlines()
    grid = [(C, gamma) for C in (1 / 8, 1, 8) for gamma in (1 / 8, 2)]
    expected = [100 * cross_val_score(svm.SVC(C=C, gamma=g), X, TWO, cv=cv).mean() for C, g in grid]
    assert_allclose(np.loadtxt(table[1:])[:, 1:].ravel(), expected, atol=0.006)
    assert best == "Best: -c {:g} -g {:g}".format(*grid[np.argmax(expected)])
    assert score == f"Cross Validation Accuracy = {max(expected):g}%"


def test_null_keeps_a_parameter_out_of_the_search(run):
    cv = folds(read_problem(parse(["train", "train"])), 5)
    expected = 100 * cross_val_score(svm.SVC(C=4, gamma=3), X, TWO, cv=cv).mean()
    score = f"Cross Validation Accuracy = {expected:g}%\n"
    assert run("search -q -log2c 2,2,1 -log2g null -g 3 train").out == f"Best: -c 4\n{score}"
    assert run("search -q -log2c null -c 4 -log2g 1,1,1 train").out.startswith("Best: -g 2\n")


@pytest.mark.parametrize("y", [TWO, -TWO, TWO + 1, 1 - TWO, FOUR])
@pytest.mark.parametrize("is_ours", [True, False])
def test_probabilities_have_libsvms_values_and_layout(y, is_ours, run):
    write("train", X, y)
    theirs = libsvm_model("-b 1")
    run("train -b 1 train model") if is_ours else svmutil.svm_save_model("model", theirs)
    run("predict -b 1 test model out")
    rows, model = svmutil.svm_read_problem("test"), svmutil.svm_load_model("model")
    labels, _, probabilities = svmutil.svm_predict(*rows, model, "-q -b 1")
    header, *lines = Path("out").read_text().splitlines()
    assert header.split() == ["labels", *map(str, theirs.get_labels())]
    assert_allclose(np.loadtxt(lines), np.column_stack([labels, probabilities]), rtol=1e-5)
    assert "-b 1 would write" in run("predict test model out").out
    assert_array_equal(np.loadtxt("out"), libsvm_predictions("test", "model"))


@pytest.mark.parametrize(("flags", "y"), [("", FOUR), ("-s 3", TARGET), ("-s 3 -p 99", TARGET)])
def test_a_precomputed_kernel_on_some_of_its_rows(flags, y, run):
    chosen = np.random.default_rng(0).permutation(48)[:40]
    write("train", np.c_[chosen + 1, X[chosen] @ X.T + 1], y[chosen], range(49))
    write("test", np.c_[np.ones(100), Z @ X.T + 1], GUESSES, range(49))
    run(f"train -t 4 -e 1e-7 {flags} train model")
    run("predict test model out")
    kind = svm.SVR(epsilon=99 if "-p" in flags else 0.1) if flags else svm.SVC()
    expected = kind.set_params(kernel="linear", tol=1e-7).fit(X[chosen], y[chosen]).predict(Z)
    assert np.mean(abs(np.loadtxt("out") - expected) < 1e-3) > 0.9  # tied votes may differ
    rows = svmutil.svm_read_problem("test")
    theirs = svmutil.svm_predict(*rows, svmutil.svm_load_model("model"), "-q")[0]
    assert_allclose(np.loadtxt("out"), theirs, atol=1e-10)
    assert "Cross Validation" in run(f"train -t 4 -v 2 {flags} train").out
    if "-p" not in flags:
        write("test", Z, GUESSES)
        assert "These end at 3" in run("predict test model out", 1).err


def test_rows_without_labels_get_predictions_and_no_score(run):
    run("train train")
    run("predict test train.model expected")
    write("test", Z, [""] * 100)
    assert run("predict test train.model out") == ("", "")
    assert Path("out").read_text() == Path("expected").read_text()


def test_search_defaults_to_the_practical_guides_grid():
    options = parse(["search", "train"])
    assert np.log2(options.log2c).tolist() == list(range(-5, 16, 2))
    assert np.log2(options.log2g).tolist() == list(range(-15, 4, 2))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "no rows"),
        ("1 1:1\n\n# note\nyes 1:2\n1 1:3\n", "", "line 4: could not convert"),
        ("1 1:1\n-1 5:1 2:1\n", "", "line 2: .*sorted"),
        ("1 1:1\n-1 1:nan\n", "", "line 2: a value is NaN"),
        ("1 1:1\n-1 99999999999:1\n", "", "line 2: an index is above"),
        ("1 1:0.5 0.7\n", "", "line 1: a feature has no colon"),
        ("1 0.5 0.7\n", "", "CSV table.*dump_svmlight_file"),
        ("1,0.5,0.7\n", "", "CSV table.*dump_svmlight_file"),
        ("label;time\n1;2020-01-01 12:30:00\n", "", "CSV table.*dump_svmlight_file"),
        ("1:1\n1:2\n", "", "the rows have no labels"),
        ("1:1\n1 1:2\n", "", "line 2 starts with a label, and line 1 does not"),
        ("1:1\n\n1:2\n", "-s 2", "line 2 is blank"),
        ("1\n-1\n", "", "no row has a feature"),
        ("1 1:1\n1 1:2\n", "", "use -s 2"),
        ("0.5 1:1\n1 1:2\n", "", "use -s 3"),
        ("1 1:1\n-1 9:-2\n", "-t chi2", "feature 9 has a negative value"),
        ("1 1:1\n" * 9 + "-1 1:2\n", "-s 1", "largest feasible nu here is 0.2"),
    ],
)
def test_bad_data_gives_one_line_and_leaves_the_model(content, flags, message, run):
    Path("bad").write_text(content)
    Path("model").write_text("svm_type old")
    out, err = run(f"train {flags} bad model", 1)
    assert not out and re.fullmatch(f"jaxsvm: bad: .*{message}.*\n", err)
    assert Path("model").read_text() == "svm_type old"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train missing", 1, "missing: No such file"),
        ("train train test", 1, "test: exists and is not a model"),
        ("train train nowhere/model", 1, "folder is missing"),
        ("predict test train out", 1, "train: this is not a model file"),
        ("predict train.model test out", 1, "The order is DATA MODEL OUTPUT"),
        ("predict test train.model test", 1, "test: is also an input"),
        ("predict test cut out", 1, "cut: the model file is truncated"),
        ("search -s 2 train", 1, "no labels"),
        ("train -s 3 -b 1 train", 2, "regression and one-class models have no probabilities"),
        ("predict -b 1 test train.model out", 1, "no class probabilities. Train with -b 1"),
        ("train -t 4 train", 1, "label 0:NUMBER"),
        ("train -s 1 -n 0 train", 2, "-n: expected a number above 0"),
        ("search -log2c null -log2g null train", 1, "no C or gamma to search"),
        ("scale -l 1 train", 2, "-l must be below -u"),
        ("scale -y 1 train", 2, "-y: expected a finite number"),
        ("scale -s new -r old train", 2, "cannot be used together"),
        ("scale -s test train", 1, "test: exists and is not a range file"),
        ("scale -r test train", 1, "test: this is not a range file"),
        ("train -c -1 train", 2, "-c: expected a number above 0"),
        ("train -v 1 train", 2, "2 or more folds"),
        ("train -w 5 train", 2, "as in -w1 5"),
        ("search -log2c 1,1e9,1 train", 2, "under 100 steps"),
    ],
)
def test_mistakes_give_one_line_and_change_no_file(command, status, message, run):
    svmutil.svm_save_model("train.model", libsvm_model(""))
    Path("cut").write_text(Path("train.model").read_text()[:-30])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.fullmatch(f"jaxsvm: .*{message}.*\n", run(command, status).err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_predictions_may_go_to_a_redirected_stream(run):
    svmutil.svm_save_model("model", libsvm_model(""))
    with open("log", "a") as log:
        print(5, file=log, flush=True)
        run(f"predict test model /dev/fd/{log.fileno()}")
    assert_array_equal(np.loadtxt("log"), [5, *libsvm_predictions("test", "model")])


def test_a_weight_for_a_missing_label_warns(run):
    assert "label 4 specified in weight is not found" in run("train -w4 2 train").err


def test_demo_prints_the_worked_example_and_a_real_score(run):
    out = run("demo").out
    k_ac = [line.split()[-3] for line in out.split("K(A,E)\n")[1].splitlines()[:8]]
    assert " ".join(k_ac) == "14.0000 225.0000 0.1653 0.8854 0.5488 0.6612 0.7345 3.0000"
    assert re.search(r"alpha +0.6770 +0.6770 +0.5126 +0.5126 +0.3288", out)
    assert "device" in out and float(re.search(r"= ([\d.]+)%", out)[1]) > 94


def test_a_repeated_command_compiles_nothing(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    command = [sys.executable, "-m", "jaxsvm", "train", "train", "model"]
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert first.returncode == second.returncode == 0, first.stderr[-1000:] + second.stderr[-1000:]
    assert "PERSISTENT COMPILATION CACHE MISS" in first.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" not in second.stderr
    assert (
        first.stdout == second.stdout
        and (tmp_path / "cache/jaxsvm").stat().st_mode & 0o777 == 0o700
    )
