"""Data, range and model files as editors and other systems save them."""

import re
from pathlib import Path

import pytest

SAME = {
    "CRLF and a byte-order mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: f"{text}\n  \n".encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
}
COMMANDS = {
    "test": "predict -b 1 test model out",
    "model": "predict -b 1 test model out",
    "ranges": "scale -r ranges test",
}


@pytest.fixture(autouse=True)
def written(run):
    run("scale -y 0 1 -s ranges train")
    run("train -b 1 train model")
    run(COMMANDS["model"])


@pytest.mark.parametrize("name", COMMANDS)
def test_ordinary_forms_give_the_same_result(name, run):
    text, expected = Path(name).read_text(), (run(COMMANDS[name]), Path("out").read_text())
    for form, change in SAME.items():
        Path(name).write_bytes(change(text))
        assert (run(COMMANDS[name]), Path("out").read_text()) == expected, form


@pytest.mark.parametrize("name", COMMANDS)
def test_other_forms_are_refused_by_name(name, run):
    text = Path(name).read_text()
    Path(name).write_bytes(text.encode("utf-16"))  # as Windows PowerShell redirects output
    assert re.match(f"jaxsvm: {name}: .*UTF-8", run(COMMANDS[name], 1).err)
    Path(name).write_text(text.replace(".", ","))
    assert re.match(rf"jaxsvm: {name}: .*'[^']*\d,\d", run(COMMANDS[name], 1).err)
