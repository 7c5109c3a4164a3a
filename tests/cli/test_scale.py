"""`jaxsvm scale`, against svm-scale where Debian's libsvm-tools is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_cases import GUESSES, TARGET, X, Z, write
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import MinMaxScaler

# What svm-scale of LIBSVM 3.24 prints and saves for these rows.
UNSCALED = "1 1:2 2:5 4:-1\n-1 1:4 2:5\n0.5 1:3.1 2:5 4:3\n"
SCALED = {
    "": ("1 1:-1 4:-1 \n-1 1:1 4:-0.5 \n0.5 1:0.1 4:1 \n", "x\n-1 1\n1 2 4\n4 -1 3\n"),
    "-l 0 -u 2 -y -2 0": (
        "0 \n-2 1:2 4:0.5 \n-0.5 1:1.1 4:2 \n",
        "y\n-2 0\n-1 1\nx\n0 2\n1 2 4\n4 -1 3\n",
    ),
}


@pytest.mark.parametrize("flags", SCALED)
def test_scale_prints_and_saves_what_svm_scale_does(flags, run):
    Path("data").write_text(UNSCALED)
    assert (run(f"scale {flags} -s ranges data").out, Path("ranges").read_text()) == SCALED[flags]
    assert run("scale -r ranges data").out == SCALED[flags][0]


def test_scale_applies_saved_ranges_to_other_rows(run):
    Path("ranges").write_bytes(SCALED[""][1].replace("\n", "\r\n").encode("utf-8-sig"))
    Path("data").write_text("1:6 2000000000:1\n1:3 4:1\n")
    out, err = run("scale -r ranges data")
    assert out == "1:3 4:-0.5 \n1:0\n" and "such as 2000000000. They are scaled to 0" in err
    Path("ranges").write_text("x\n-1 1\n1 2\n")
    assert "ranges: line 3: expected `index least most`" in run("scale -r ranges data", 1).err


def test_scale_matches_scikit_learns_scaler(run):
    run("scale -s ranges train")
    Path("scaled").write_text(run("scale -r ranges test").out)
    rows, labels = load_svmlight_file("scaled")
    assert_allclose(rows.toarray(), MinMaxScaler((-1, 1)).fit(X).transform(Z), atol=1e-5)
    assert_array_equal(labels, GUESSES)


def svm_scale(arguments):
    return subprocess.check_output(["svm-scale", *arguments.split()], text=True)


@pytest.mark.skipif(not shutil.which("svm-scale"), reason="needs LIBSVM's svm-scale")
@pytest.mark.parametrize("flags", ["", "-l 0", "-l -3 -u 0.5 -y 0 10"])
@pytest.mark.parametrize("seed", range(4))
def test_each_tool_reads_the_others_ranges(flags, seed, run):
    """Columns of any size and sign, some constant or empty, and some new in the test rows."""
    random = np.random.default_rng(seed)
    rows = (random.normal(size=(96, 9)) + random.normal(size=9)) * 10.0 ** np.arange(-8, 10, 2)
    rows *= random.uniform(size=rows.shape) < random.choice([0.1, 0.6, 1], 9)
    rows[:48, random.choice(9, 2, replace=False)] = 0, 7
    indices = np.cumsum(random.integers(1, 4, 9))
    write("train", rows[:48], TARGET, indices)
    write("test", rows[48:], 2 * TARGET, indices)
    assert run(f"scale {flags} -s ours train").out == svm_scale(f"{flags} -s theirs train")
    assert Path("ours").read_text() == Path("theirs").read_text()
    assert run("scale -r theirs test").out == svm_scale("-r ours test")


def test_a_reader_that_leaves_early_causes_no_message():
    write("train", np.tile(X, (200, 1)), np.tile(TARGET, 200))
    command = [sys.executable, "-m", "jaxsvm", "scale", "train"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
