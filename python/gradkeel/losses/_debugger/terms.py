"""Reading what the user's function returns."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from gradkeel._distributed import is_distributed, whole

TermsFunction = Callable[[], Mapping[str, Tensor | float | None] | Tensor]


class Terms(NamedTuple):
    present: dict[str, Tensor | float]
    absent: tuple[str, ...]

    def values(self) -> dict[str, float]:
        terms = self.present.items()
        return {
            name: whole(x.detach()).item() if isinstance(x, Tensor) else float(x)
            for name, x in terms
        }

    def as_plain_tensors(self) -> "Terms":
        """Return the terms with each DTensor gathered into a plain tensor. May run a collective."""
        plain = {name: whole(x) if is_distributed(x) else x for name, x in self.present.items()}
        return Terms(plain, self.absent)

    def total(self) -> Tensor | None:
        """Return the sum of the terms, or None if it does not require a gradient."""
        tensors = [x for x in self.present.values() if isinstance(x, Tensor)]
        # A DTensor can be added neither to a plain tensor nor to one of another mesh.
        meshes = {x.device_mesh if is_distributed(x) else None for x in tensors}
        terms = self.as_plain_tensors() if len(meshes) > 1 else self
        total = functools.reduce(operator.add, terms.present.values() or [0.0])
        return total if isinstance(total, Tensor) and total.requires_grad else None


def evaluate(terms: TermsFunction) -> Terms:
    given = terms()
    if isinstance(given, Tensor):
        given = {"loss": given}
    if not isinstance(given, Mapping):
        raise TypeError(f"terms() must return a dict of scalars; got {type(given).__name__}")
    present: dict[str, Tensor | float] = {}
    for name, term in given.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of terms must be strings; got {name!r}")
        if isinstance(term, Tensor):
            if term.numel() != 1 or term.is_complex():
                raise ValueError(
                    f"term {name!r} must be one real number; got {term.dtype} of shape "
                    f"{tuple(term.shape)}. Reduce it with mean() or sum()"
                )
            present[name] = term.reshape(()) if term.dim() else term
        elif isinstance(term, numbers.Real):
            present[name] = float(term)
        elif term is not None:
            raise TypeError(
                f"term {name!r} must be a tensor, or None if absent; got {type(term).__name__}"
            )
    return Terms(present, tuple(name for name in given if name not in present))
