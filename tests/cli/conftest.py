"""Each test runs commands in a folder of its own, which holds `train` and `test`."""

import pytest
from cli_cases import GUESSES, TWO, X, Z, write

from jaxsvm import _cli


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_cli, "_keep_compiled_code", lambda: None)  # it would outlive the test
    write("train", X, TWO)
    write("test", Z, GUESSES)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        capsys.readouterr()
        try:
            assert _cli.main(command.split()) == status, capsys.readouterr().err
        except SystemExit as exit:
            assert exit.code == status
        return capsys.readouterr()

    return run
