"""Run scikit-learn's own test_svm.py and test_sparse.py on jaxsvm's five estimators.

    python scripts/sklearn_tests.py [pytest's options]

The tests of LinearSVC and LinearSVR, and cases that build none of the five, are not counted. Some
of the rest must fail: docs/migrating.md lists the deliberate differences.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import pytest
import sklearn.svm

import jaxsvm

NAMES = "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"


class Tally:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.is_ours, self.outcomes = False, []

    def substitute(self, name: str) -> None:
        ours = getattr(jaxsvm, name)
        construct = ours.__init__

        @functools.wraps(construct)
        def noted(*arguments: Any, **parameters: Any) -> None:
            self.is_ours = True
            construct(*arguments, **parameters)

        ours.__init__ = noted
        setattr(sklearn.svm, name, ours)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        report = yield
        if call.when == "setup":
            given = item.callspec.params.values() if hasattr(item, "callspec") else ()
            self.is_ours = any(type(value).__name__ in NAMES for value in given)
        elif call.when == "call" and self.is_ours and "linear" not in item.originalname:
            self.outcomes.append(report.passed)
        return report


def main() -> None:
    tally = Tally()
    for name in NAMES:
        tally.substitute(name)
    modules = [f"sklearn.svm.tests.test_{name}" for name in ("svm", "sparse")]
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", *sys.argv[1:]]
    pytest.main(["--pyargs", *modules, *options], plugins=[tally])
    passed, total = sum(tally.outcomes), len(tally.outcomes)
    print(f"scikit-learn {sklearn.__version__}: {passed} of {total} cases on our classes pass.")


if __name__ == "__main__":
    main()
