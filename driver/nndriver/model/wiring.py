"""Which of a model's outputs are fed back to its inputs, and which go to the caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from nndriver.errors import require

Feedback = bool | Mapping[str, str]


@dataclass(frozen=True)
class Wiring:
    """Options that are equal in effect and spelling compare equal, since they go into keys."""

    by_name: bool = False
    """Feeds each output back to the input of equal name, shape and type, if there is one."""
    pairs: tuple[tuple[str, str], ...] = ()
    """The names of an output and of the input that it feeds, in sorted order."""
    outputs: tuple[str, ...] | None = None
    """What a run returns. None is every output that is not fed back."""

    @classmethod
    def of(cls, feedback: Feedback, outputs: Sequence[str] | None) -> Self | None:
        """From a caller's arguments. None if they leave the model as it is."""
        require(
            isinstance(feedback, bool | Mapping),
            "feedback must be True, False, or a mapping from output names to input names",
        )
        require(
            outputs is None or (isinstance(outputs, Sequence) and not isinstance(outputs, str)),
            "outputs must be a list of names",
        )
        pairs = [*feedback.items()] if isinstance(feedback, Mapping) else []
        for name in (*(name for pair in pairs for name in pair), *(outputs or ())):
            require(isinstance(name, str) and name.isprintable(), f"{name!r} is not a name")
        wiring = cls(feedback is True, (*sorted(pairs),), None if outputs is None else (*outputs,))
        return None if wiring == cls() else wiring
