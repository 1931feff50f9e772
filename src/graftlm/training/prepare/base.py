"""A preparation is a function from examples to examples. The checkpoint stores its result, so it runs only once.

Every process calls it, and the main one's result counts. `plan.distributed.split_between_processes` shares out work.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal, Self

from graftlm.config.settings import OwnSettings
from graftlm.core.cells import Inputs
from graftlm.core.errors import SettingError
from graftlm.core.registry import Registry
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedExample
from graftlm.tables.examples import Example
from graftlm.training.clock import NEVER, OTHER_STAGE, Deadline
from graftlm.training.loop.checkpointer import Checkpointer
from graftlm.training.plan import Plan, Schedule
from graftlm.training.tokens import TokenizedDataset


@dataclass(frozen=True)
class Examples:
    """What a preparation gets and returns. A cell that it makes up, and what it measures, must be fit for JSON."""

    train: Sequence[Example]  # One that is returned without references is dropped.
    valid: Sequence[Example] = ()  # If a preparation returns none, the validation rows stay as they were.
    measured: Mapping[str, Any] = field(default_factory=dict)  # Later preparations get this too.


@dataclass(frozen=True)
class TrainingSet:
    """The examples that a stage trains on, as token ids, and the schedule that suits them."""

    train: TokenizedDataset
    valid: list[TokenizedExample]
    schedule: Schedule
    measured: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.train, plan.valid, plan.schedule)

    @property
    def examples(self) -> Examples:
        return Examples(self.train.examples, [item.example for item in self.valid], self.measured)

    def replaced_by(self, made: Examples, plan: Plan) -> "TrainingSet":
        preprocessor = self.train.preprocessor
        train = TokenizedDataset.in_memory(preprocessor, made.train)
        valid = preprocessor.examples(made.valid) or self.valid
        return replace(self, train=train, valid=valid, schedule=plan.schedule_for(train))


@dataclass(frozen=True)
class Unpaired:
    """The rows of `--unpaired`: texts without inputs, and inputs without texts. They are not the table's."""

    texts: list[str]
    sources: list[Inputs]


@dataclass(frozen=True)
class RunContext:
    """What a preparation or a stage may use besides its examples."""

    plan: Plan
    checkpointer: Checkpointer
    deadline: Deadline = NEVER  # When the work that is given this context should end.
    unpaired: Unpaired | None = None
    model: Graft | None = None  # A preparation that needs only the table has none.
    round: int = 0  # How often the preparation has run before.


@dataclass(frozen=True)
class Preparation:
    """Those that need only the table run before the model is built, and each gets the result of the one before.

    One that needs the model starts from the last of those results, and the method's stages then run on its own.
    """

    make: Callable[[Examples, RunContext], Examples]
    order: int  # A lower one comes first. Grounding has 50, so whatever writes texts for the table has less.
    applies: Callable[[Examples, RunContext], int]  # Whether it runs. With a model, a number asks for more rounds.
    needs: Literal["table", "model", "trained model"] = "table"
    unwritten: bool = False  # Whether it also gets the table's rows that have no text, as examples without references.
    own_settings: type[OwnSettings] = OwnSettings  # `plan.settings.of` returns their values.
    # How the result is trained on. By default it takes the place of the examples.
    training_set: Callable[[TrainingSet, Examples, Plan], TrainingSet] = TrainingSet.replaced_by
    title: str = "prepare examples"  # With a model, it is a stage that has this title,
    time: float = OTHER_STAGE  # and this much of a training stage's time.


preparations: Registry[Preparation] = Registry("preparation", on_demand="graftlm.training.prepare")


def preparation(name: str, **how: Any) -> Callable[[Callable[..., Examples]], Callable[..., Examples]]:
    """Registers a function. The keywords are the other fields of `Preparation`."""

    def register(make: Callable[..., Examples]) -> Callable[..., Examples]:
        preparations.register(name)(Preparation(make, **how))
        return make

    return register


def read_unpaired(data: Any, plan: Plan) -> Unpaired | None:
    """Back-translation is research, so only `--unpaired` imports it, which registers it."""
    if data is not None:
        return import_module("graftlm.research.back_translation").read_unpaired(data, plan)
    if stray := next((key for key in plan.settings.model_fields_set if key.startswith("unpaired_")), None):
        raise SettingError(f"The setting {stray!r} is for back-translation.", "Give --unpaired FILE, or drop it.")
    return None
