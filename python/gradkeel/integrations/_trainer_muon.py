"""Muon under the transformers Trainer, which hands an optimizer its groups but not the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradkeel._compat.trainers import model_of_calling_trainer
from gradkeel._errors import UnusableError
from gradkeel.optim import BGEAdam, divide_groups


class MuonBGEAdam(BGEAdam):
    """A BGEAdam that divides each of the Trainer's groups between Muon and Adam."""

    def __init__(
        self,
        params: Sequence[dict[str, Any]],
        override: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        if (model := model_of_calling_trainer()) is None:
            raise UnusableError(
                "bge_adam(muon=True) only works as a Trainer's optimizer_cls_and_kwargs. In your "
                "own loop, use BGEAdam.with_muon(model)"
            )
        super().__init__(divide_groups(model, params, override), **settings)
