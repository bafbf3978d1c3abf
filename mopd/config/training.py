"""How a run samples, trains and evaluates."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mopd.config.base import MemoryShare, Precision, Section, Share, Text

Beta = Annotated[float, Field(ge=0, lt=1)]


class SamplingConfig(Section):
    max_tokens: PositiveInt = 256
    """The maximum length of one response. If you leave it out, mopd [fits it to each
    domain](strategy.md#length-limits)."""
    max_turns: PositiveInt = 32
    """The maximum number of replies in one [episode](environments.md), including those that call tools."""
    temperature: PositiveFloat = 1.0
    """[The temperature](teachers.md#temperature) of sampling and of the loss. It must be 1 with `candidate`."""
    top_p: float = 1.0
    """It must be 1, so that the samples come from the distribution that is trained."""
    stop: tuple[Text, ...] = ()
    """Strings that end a response. The token that completes one stays in the response."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """Token ids that end a response, in addition to the stop tokens of the tokenizer and of
    `generation_config.json`."""
    merge_stops: bool | None = None
    """Whether [all stop tokens count as one action](objectives.md#stop-tokens) in the loss. By default, they do in a
    new distillation run."""
    truncated: Literal["train", "drop"] = "train"
    """Whether to train on a response that a limit cut off, or to drop it with its whole group."""
    context: PositiveInt | None = None
    """The maximum length of a sample in tokens, prompt included, if it is to be below the models' own."""
    overlong: Literal["error", "drop"] = "error"
    """Whether a row that does not fit in the context stops the run, or is left out and counted."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Extra arguments for the chat template, such as `{enable_thinking: false}`."""
    response_template: dict[str, Any] | None = None
    """A transformers response template for [the model's tool calls](environments.md#call-formats), if mopd does not
    know their format."""


class EvaluationConfig(Section):
    max_prompts: PositiveInt | None = None
    """Evaluates only this many of each domain's rows, chosen at random with its `holdout_seed`."""
    max_tokens: PositiveInt | None = None
    """Overrides the other limits on a response during evaluation."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 means greedy decoding."""
    samples: PositiveInt = 1
    """The number of responses to each prompt, for avg@k and pass@k. More than 1 needs a `temperature` above 0."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The threshold of nucleus sampling."""
    top_k: PositiveInt | None = None
    """Only this many of the likeliest tokens can be sampled."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError("greedy answers are all the same, so with `samples` above 1 set a `temperature` above 0")
        return self


class ScheduleConfig(Section):
    type: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up."""
    warmup_updates: NonNegativeInt = 0
    """The number of updates over which the learning rate rises linearly to `training.learning_rate`."""
    final_ratio: Share = 0.0
    """The learning rate at the end of the decay, as a fraction of `training.learning_rate`."""
    on_policy_ratio: Share = 1.0
    """The factor on the scheduled rate once a `training.teacher_warmup` has ended."""


class TrainingConfig(Section):
    updates: PositiveInt = 40
    """The number of training steps, each on one batch."""
    epochs: PositiveFloat | None = None
    """In place of `updates`, the run lasts until every domain has gone through its rows this many times."""
    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate. Under `strategy: auto`, mopd [chooses it](strategy.md#the-learning-rate)."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The learning rate's warm-up and decay."""
    teacher_warmup: NonNegativeInt = 0
    """How many of the updates come first and train on [the teachers' own answers](teachers.md#warming-up)."""
    warmup_answers: Literal["teacher", "data"] = "teacher"
    """With `data`, those updates train on the rows' own replies, which the teachers score."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimiser. Its state is always kept in fp32."""
    offload_optimizer: bool = False
    """Whether to keep AdamW's state in [host memory](gpus.md#offloading-the-optimiser) and run its step on the CPU."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its first and second moment estimates."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay. It applies to every trained weight, including norms and biases."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is clipped to this norm. Set it to `null` to turn clipping off."""
    max_lag: NonNegativeInt = 2
    """The maximum [staleness](architecture.md#lag) of a sample, in updates. 0 is fully on-policy, and higher values let
    generation and training overlap."""
    ranks: PositiveInt = 1
    """The number of trainer processes. With more than one, FSDP2 shards the model across them."""
    shard_ranks: PositiveInt | None = None
    """The number of ranks that [share one copy](gpus.md#long-samples-and-many-nodes) of the weights and the optimiser's
    state (HSDP). By default, all do."""
    sequence_ranks: PositiveInt = 1
    """The number of ranks over which [each sample's tokens are split](gpus.md#long-samples-and-many-nodes)."""
    expert_ranks: PositiveInt = 1
    """The number of ranks among which [each layer's experts are divided](gpus.md#long-samples-and-many-nodes)."""
    address: Text | None = None
    """The `HOST:PORT` of rank 0, for [services started by hand](architecture.md#starting-services-by-hand)."""
    gpus: tuple[NonNegativeInt, ...] | None = None
    """The trainer's GPU indexes, one for each rank. By default, mopd [assigns them](gpus.md#placing-the-roles)."""
    memory_share: MemoryShare | None = None
    """The fraction of its GPU's memory that each rank may use."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device to train on. `auto` uses GPUs if there are any."""
    dtype: Precision = "auto"
    """The precision of the arithmetic. `auto` is [the fastest safe type](models.md#precision)."""
    activation_checkpointing: bool = False
    """Whether to save memory by recomputing each layer's activations in the backward pass."""
    pack: bool = True
    """Whether to pack samples without padding, [where the architecture allows](models.md)."""
    train_tower: bool = False
    """Whether to train [the vision tower](models.md#images)."""
    replay_routes: bool = False
    """Whether a mixture of experts is trained with [the experts that the sampler chose](gpus.md#the-trainer) at each
    token."""
    micro_batch_tokens: PositiveInt = 4096
    """The maximum number of tokens in one forward and backward pass. Lower it to save memory; it does not change the
    gradient. A longer sample gets a pass of its own. Unless it is set, one rank on a few cores takes fewer."""
    eval_every: NonNegativeInt = 10
    """The number of updates between evaluations. With 0, only the start and the end are evaluated."""
    overlap_evaluation: bool | None = None
    """Whether training [goes on during an evaluation](architecture.md#lag). By default, it does on GPUs."""
    checkpoint_every: NonNegativeInt = 20
    """The number of updates between checkpoints. One is also written at each new best evaluation and when the run ends
    or stops, and with 0, only then."""
    keep_checkpoints: PositiveInt = 2
    """The number of recent checkpoints to keep, besides the best one."""
    export_dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the final weights in `model/`. `bfloat16` halves their size, but can round away small changes
    from training."""

    @model_validator(mode="after")
    def _ranks_divide(self) -> Self:
        for key, count in {"shard_ranks": self.shard_ranks, "sequence_ranks": self.sequence_ranks}.items():
            if count and self.ranks % count:
                raise ValueError(f"`{key}` ({count}) must divide `ranks` ({self.ranks})")
        key, holders = ("shard_ranks", self.shard_ranks) if self.shard_ranks else ("ranks", self.ranks)
        if holders % self.expert_ranks:
            raise ValueError(f"`expert_ranks` ({self.expert_ranks}) must divide `{key}` ({holders})")
        if self.sequence_ranks > 1 and not self.pack:
            raise ValueError("`sequence_ranks` needs `pack: true`")
        return self
