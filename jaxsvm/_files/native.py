"""jaxsvm's own model file, which holds numbers and names and no code."""

import contextlib
import zipfile
from collections.abc import Iterator, Sequence
from tokenize import TokenError
from typing import Any

from jaxsvm._files.archive import Fields, Refusal, read_archive, write_archive
from jaxsvm._files.atomic import AnyPath, replacing
from jaxsvm._files.estimator import build_estimator, estimator_fields
from jaxsvm._files.pure import build_model, model_fields
from jaxsvm._files.values import Decoder, encode_fields
from jaxsvm._fit.model import Model
from jaxsvm._kernels.base import Kernel

# What the ZIP, JSON and NumPy readers raise for bad bytes, and what a field of the wrong type does.
_DAMAGE = (
    zipfile.BadZipFile, EOFError, OSError, RuntimeError, TokenError, ArithmeticError,
    AttributeError, LookupError, TypeError, ValueError,
)  # fmt: skip


def save(model: Any, path: AnyPath) -> None:
    """Write a fitted estimator, or a pure model or a batch of them, for `load` to read.

    The file holds the support vectors and no other training rows. If saving fails, a file that was
    at `path` stays whole. For a search, save its `best_estimator_`::

        jaxsvm.save(jaxsvm.SVC().fit(X, y), "model.jaxsvm")
    """
    write_fields(model_fields(model) if isinstance(model, Model) else estimator_fields(model), path)


def load(path: AnyPath, kernels: Sequence[type[Kernel]] = ()) -> Any:
    """Read what `save` wrote, in this or any earlier release. No code in the file is run.

    `kernels` lists your own `Kernel` classes that the model uses. A file that is damaged, foreign
    or from a newer release raises `ValueError`::

        model = jaxsvm.load("model.jaxsvm", kernels=[Cauchy])
    """
    fields = read_fields(path, kernels)
    with naming_damage(path):
        return build_estimator(fields) if "estimator" in fields else build_model(fields)


def write_fields(fields: Fields, path: AnyPath) -> None:
    arrays: dict[str, Any] = {}
    content = encode_fields(fields, "", arrays)
    with replacing(path) as file:
        write_archive(file, content, arrays)


def read_fields(path: AnyPath, kernels: Sequence[type[Kernel]] = ()) -> Fields:
    kinds: list[Any] = [kernels] if isinstance(kernels, type) else list(kernels)
    if not all(isinstance(kind, type) and issubclass(kind, Kernel) for kind in kinds):
        raise ValueError(f"kernels must list subclasses of jaxsvm.Kernel; got {kernels!r}.")
    with open(path, "rb") as file, naming_damage(path):
        header, read_array = read_archive(file)
        return Decoder(read_array, {kind.__name__: kind for kind in kinds}).fields(header)


@contextlib.contextmanager
def naming_damage(path: AnyPath) -> Iterator[None]:
    """Turn whatever a bad file raises into one `ValueError` that names it."""
    try:
        yield
    except Refusal as error:
        raise ValueError(f"{path}: {error}") from None
    except _DAMAGE as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path}: the model file is truncated or damaged ({cause}). Copy or save it again."
        ) from error
