"""The `jaxsvm` command."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxsvm._cli.options import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure is one line on standard error."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    _keep_compiled_code()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"jaxsvm._cli.{options.command}").run(options)
            sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
        return 141
    except OSError as error:
        _say(f"{error.filename}: {error.strerror}" if error.filename else error)
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        _say(error)
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1


def _say(message: Any) -> None:
    print("jaxsvm:", *str(message).split(), file=sys.stderr)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _keep_compiled_code() -> None:
    """Turn on JAX's persistent cache, unless the user has chosen one."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):  # without a home, commands compile each time
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsvm"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The cache holds machine code, so nobody else may own the folder or write to it.
        if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
            return
        folder.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
