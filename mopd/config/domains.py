"""A domain: its rows, its task and its teacher."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from mopd.base.locations import split_task
from mopd.config.base import Location, Section, Seed, Text
from mopd.config.servers import Task, Tool

# The names of columns that hold something other than text, such as `images`, `image_1` and `audio_path`.
MEDIA_COLUMN = re.compile(r"(image|audio|video)s?(_(\d+|bytes|(url|path|file)s?))?", re.IGNORECASE)
# Other names of the columns that mopd reads. verifiers writes `tool_defs`, and OpenAI's older format `functions`.
OTHER_NAMES = {"tool_defs": "tools", "functions": "tools", "system_prompt": "system", "system_message": "system"}
# Columns that other trainers give to the model, and mopd cannot.
UNREAD = ("history", "documents", "chat_template_kwargs")


class DatasetConfig(Section):
    dataset: Text
    """The id of a data set on the Hugging Face Hub, or a local folder that holds split files."""
    subset: Text | None = None
    """The subset of a Hub data set, such as `main` for `openai/gsm8k`."""
    split: Text | None = None
    """The split to read. By default, it is the train, validation or test split respectively."""
    revision: Text | None = None
    """The data set's branch, tag or commit on the Hub."""

    def __str__(self) -> str:
        details = ", ".join(f"{key} {value}" for key in ("subset", "split") if (value := getattr(self, key)))
        return f"{self.dataset} ({details})" if details else self.dataset


def _kind_of_source(source: object) -> str:
    if isinstance(source, dict | DatasetConfig):
        return "a data set"
    return "files" if isinstance(source, list | tuple) else "file"


Source = Annotated[
    Annotated[Location, Tag("file")]
    | Annotated[tuple[Location, ...], Field(min_length=1), Tag("files")]
    | Annotated[DatasetConfig, Tag("a data set")],
    Discriminator(_kind_of_source),
]


def as_text(value: object) -> str:
    """A filter compares text, since one file may have 1 where another has 1.0 or "1"."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_path(wanted: Any, prefix: str = "") -> Any:
    """Flattens a filter to dotted paths, because an override turns `a.b` into nested sections."""
    if not isinstance(wanted, dict):
        return wanted
    paths: dict[str, list[str]] = {}
    for key, value in wanted.items():
        if isinstance(value, dict):
            paths |= _by_path(value, f"{prefix}{key}.")
        else:
            values = value if isinstance(value, list | tuple) else [value]
            paths[f"{prefix}{key}"] = [as_text(item) for item in values if item is not None]
    return paths


Filter = Annotated[dict[Text, Annotated[tuple[str, ...], Field(min_length=1)]], BeforeValidator(_by_path)]


def _places_both(template: str) -> str:
    if "{prompt}" not in template or "{hint}" not in template:
        raise ValueError("should contain {prompt} and {hint}")
    return template


def _count_or_fraction(size: float) -> float:
    if size >= 1 and not size.is_integer():
        raise ValueError("should be a whole number of rows, or a fraction below 1")
    return size


def _listed(tools: Any) -> Any:
    if isinstance(tools, str | dict) or callable(tools):
        raise ValueError("should be a list, such as [tools.py:search] or [{mcp: URL}]")
    return () if tools is None else tools


def _name_functions(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    names = set()
    for tool in (tool for tool in tools if isinstance(tool, str)):
        if not (parts := split_task(tool)):
            raise ValueError(f"{tool!r} names no function; write it as file.py:name, module:name or {{mcp: URL}}")
        if parts[1] in names:
            raise ValueError(f"two tools are called {parts[1]}, and the model calls a tool by its name; rename one")
        names.add(parts[1])
    return tools


def _can_be_ignored(column: str) -> str:
    if column not in ("system", "tools", "reasoning", *OTHER_NAMES, *UNREAD) and not MEDIA_COLUMN.fullmatch(column):
        others = ", ".join([*OTHER_NAMES, *UNREAD])
        raise ValueError(f"should be system, tools, reasoning, {others}, or a column of images, audio or video")
    return column


class FieldsConfig(Section):
    prompt: Text | None = None
    """The dotted path to a row's prompt, which is text or chat messages."""
    label: Text | None = None
    """The dotted path to the reference answer."""
    messages: Text | None = None
    """The dotted path to the whole conversation."""
    completion: Text | None = None
    """The dotted path to the reply that SFT trains on."""
    images: Text | None = None
    """The dotted path to the row's [images](data.md#images)."""


class HintConfig(Section):
    field: Text
    """The dotted path to a row's hint, such as a worked solution."""
    template: Annotated[str, AfterValidator(_places_both)] = "{prompt}\n\nHint: {hint}"
    """The text that the teacher reads in place of the last user message. It must contain `{prompt}`, which stands for
    that message, and `{hint}`."""


class DomainConfig(Section):
    train: Source | None = None
    """[The rows](data.md) to train on. A domain without them is only evaluated."""
    eval: Source | None = None
    """The validation rows, which are scored during the run."""
    test: Source | None = None
    """The test rows. They are scored only by `--split test`, and at the end of a campaign or the demo."""
    holdout: Annotated[PositiveFloat, AfterValidator(_count_or_fraction)] | None = None
    """The number or fraction of `train` rows to [hold out](data.md#holding-out-rows) as `eval`. mopd [chooses
    it](strategy.md#held-out-rows) unless you write `null`."""
    holdout_seed: Seed = 0
    """The seed that chooses those rows. It is separate from `seed`, so that runs with different seeds can be
    compared."""
    kept: bool = False
    """Whether this section adjusts [a kept domain](teachers.md#adding-a-teacher), and does not replace it."""
    system_prompt: Text | None = None
    """A system message that is added to every row that has none of its own."""
    prompt_template: Text | None = None
    """A [Jinja template](data.md#prompts-from-columns) that builds the prompt from a row's fields."""
    completion_template: Text | None = None
    """A Jinja template that builds the reply, which SFT trains on and which stands in for a missing label."""
    apply_chat_template: bool = True
    """Set it to false if your prompts already contain the chat template's tokens."""
    ignore_columns: tuple[Annotated[str, AfterValidator(_can_be_ignored)], ...] = ()
    """[Columns](data.md#other-columns) to keep from the model, such as `system`, `tools` or `images`. `reasoning`
    leaves out the messages' reasoning fields."""
    fields: FieldsConfig = FieldsConfig()
    """Where the prompt, label or reply is in rows that have none of the [known layouts](data.md#layouts)."""
    fetch_images: bool = False
    """Whether to download the images that rows name by URL."""
    filter: Filter = Field(default_factory=dict)
    """Selects this domain's rows from a [mixed file](data.md#mixed-files), by the values at dotted paths."""
    task: Task | None = None
    """[The reward function](tasks.md) or [environment](environments.md): `exact`, `choice`, `math`, `countdown`,
    `graph_color`, `tictactoe`, your own as `file.py:name`, or a server."""
    try_task: bool = True
    """Whether the checks call the task with a trial response."""
    grade_training: bool = False
    """Whether to call your own reward function on training samples although the loss reads no rewards."""
    tools: Annotated[tuple[Tool, ...], BeforeValidator(_listed), AfterValidator(_name_functions)] = ()
    """The [functions that the model may call](environments.md#tools), each as `file.py:name` or `module:name`,
    or a server."""
    max_result_characters: Annotated[int, Field(ge=16)] = 4000
    """A longer result of a tool or a server is cut, and ends in `[cut]`."""
    teacher: str | None = None
    """The name of this domain's teacher. By default, it is the teacher with the domain's name, or else the only one."""
    hint: HintConfig | None = None
    """Text from each row that [only the teacher reads](objectives.md#what-the-teacher-reads)."""
    samples_per_update: NonNegativeInt = 64
    """The exact number of this domain's samples in each update. It must be a multiple of `objective.group_size`. With
    0, the domain is only evaluated."""
    share: PositiveFloat = 1.0
    """This domain's relative share of the loss, under `objective.domain_weights`."""
    max_tokens: PositiveInt | None = None
    """Overrides `sampling.max_tokens` for this domain."""
    task_reward_weight: NonNegativeFloat | None = None
    """Overrides `objective.task_reward_weight` for this domain."""

    @model_validator(mode="after")
    def _has_rows_from_one_place(self) -> Self:
        if not (self.train or self.eval or self.test or self.kept):
            raise ValueError("give the domain `train` rows, or `eval` rows if it is only evaluated")
        if self.holdout and (self.eval or not self.train):
            raise ValueError("`holdout` makes `eval` out of rows of `train`, so give `train` and leave out `eval`")
        if self.prompt_template and (self.fields.prompt or self.fields.messages):
            raise ValueError("`prompt_template` and `fields` both say where the prompt comes from; remove one")
        if self.completion_template and self.fields.completion:
            raise ValueError("`completion_template` and `fields.completion` both give the reply; remove one")
        if self.tools and not self.apply_chat_template:
            raise ValueError("the chat template prints `tools` and their results; remove `apply_chat_template: false`")
        return self

    @property
    def is_trained(self) -> bool:
        return bool(self.train and self.samples_per_update)

    def has(self, split: str) -> bool:
        return bool(getattr(self, split) or (split == "eval" and self.holdout))
