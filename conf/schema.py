"""Every key, with its type and default. The YAML groups hold only what differs from these.

A default of None that is marked "derived" is filled in before the config is frozen.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_bool)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_bool)]
Names = Annotated[list[str], BeforeValidator(_as_list)]  # one name stands for a list of one
Variables = dict[str, Annotated[str, BeforeValidator(_as_text)] | None]  # null unsets
Precision = Literal["fp32", "bf16", "fp16"]

BUILTIN = "builtin:"  # builtin:text and builtin:sft are data; builtin:bytes is a tokenizer
HUB_DATASET = "hf:"


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


@dataclass
class Hardware(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    memory_gib: Positive | None = None  # per device
    peak_tflops: Positive | None = None  # per device, dense 16-bit; gives `mfu`
    env: Variables = field(default_factory=dict)


@dataclass
class Network(Section):
    env: Variables = field(default_factory=dict)


@dataclass
class Cluster(Section):
    kind: Literal["auto", "local"] = "auto"
    nodes: Size = 1
    devices: Size | None = None  # processes per node; derived
    threads: Size | None = None  # per process; derived, and frozen because it changes the last bits of a sum


@dataclass
class Parallelism(Section):
    engine: Literal["torch", "deepspeed"] = "torch"
    zero: Literal[0, 1, 2, 3] = 0  # what data parallelism shards: nothing, the optimizer, gradients too, weights too
    replicas: Size = 1  # hybrid sharding: this many copies, each sharded over its share of the ranks
    offload: Literal["none", "optimizer", "all"] = "none"  # what lives in host memory
    deepspeed_config: str | None = None


@dataclass
class Lora(Section):
    rank: Size = 8
    alpha: Positive = 16
    dropout: BelowOne = 0.0
    targets: Names = field(default_factory=lambda: ["q_proj", "v_proj"])
    also_train: Names = field(default_factory=list)  # modules that are trained in full


@dataclass
class Model(Section):
    config: dict[str, Any] = field(default_factory=dict)  # model_type and that transformers config's fields
    pretrained: str | None = None  # a Hub id or folder; replaces `config`
    revision: str | None = None  # of a Hub model; derived
    overrides: dict[str, Any] = field(default_factory=dict)  # fields to change in the pretrained model's config
    from_scratch: bool | None = None  # false demands `pretrained`; true takes only its config and tokenizer
    tokenizer: str | None = None  # a Hub id or folder; defaults to the pretrained model's
    init: dict[str, NonNegative] = field(default_factory=dict)  # module name -> factor on its initial weight
    lora: Lora | None = None


@dataclass
class Data(Section):
    path: Names = field(default_factory=list)
    weights: list[Positive] | None = None  # one for each entry of `path`: its share of the samples
    eval_path: Names = field(default_factory=list)
    split: Annotated[list[NonNegative], Field(min_length=2, max_length=3)] | None = None  # train, evaluation, unused
    columns: dict[str, str] = field(default_factory=dict)  # our field name -> the file's
    template: str = "auto"  # for SFT rows: auto, tokenizer, none, a Jinja file or Jinja text
    mask_documents: bool = False
    pack: bool | None = None  # null packs where the model's family allows it
    cache_dir: str | None = None  # derived: <output_root>/.cache
    workers: Size | None = None  # for tokenising; null uses every core
    max_row_mib: Positive = 64


@dataclass
class Train(Section):
    steps: Size | None = None  # derived from `epochs` where null
    epochs: Positive | None = None
    seq_len: Size = 1024
    seed: Count = 1234
    global_batch: Size = 8
    micro_batch: Size | None = None  # derived: a rank's whole share
    precision: Precision = "fp32"
    loss_scale: Annotated[Positive, Field(ge=1)] = 65536  # where fp16's dynamic scale starts
    loss_scale_window: Size = 1024  # clean steps before it doubles
    recompute: Literal["none", "layer"] = "none"
    eval_every: Size | None = None
    max_skipped_steps: Size = 3  # this many non-finite steps in a row fail the run
    deterministic: bool = False


@dataclass
class Optim(Section):
    lr: NonNegative = 3e-4
    min_lr: NonNegative = 0.0
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    schedule_steps: Size | None = None  # derived: train.steps at the first launch
    warmup: NonNegative = 0.0  # below 1 a fraction of the schedule, otherwise steps
    decay_fraction: Share = 0.1  # wsd: the share of the steps after the warm-up that decay
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip: NonNegative | None = 1.0  # a global norm; null or 0 turns it off


@dataclass
class Checkpoint(Section):
    every: Size | None = None
    every_minutes: Positive | None = None
    keep: Size = 2
    keep_every: Size | None = None  # steps that are multiples of this are never pruned
    dir: str | None = None  # another disk; checkpoints/ then links into it
    async_: Annotated[bool, Field(alias="async")] = True


@dataclass
class Export(Section):
    enabled: bool = True
    dtype: Precision | None = None  # derived: train.precision
    merge_lora: bool = False
    shard_gib: Positive = 4


@dataclass
class Tracker(Section):
    kind: Literal["wandb", "tensorboard", "none"] = "none"
    mode: Literal["offline", "online"] | None = None  # this and the next three are W&B's
    entity: str | None = None
    project: str | None = None
    name: str | None = None


@dataclass
class Config(Section):
    experiment: str = "experiment"
    output_root: str = "outputs"
    run_name: str | None = None  # a label for people; the folder is always v<N>
    rehearse: bool = False
    rehearse_on: Literal["cpu", "devices"] = "cpu"
    hardware: Hardware = field(default_factory=Hardware)
    network: Network = field(default_factory=Network)
    cluster: Cluster = field(default_factory=Cluster)
    parallelism: Parallelism = field(default_factory=Parallelism)
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    optim: Optim = field(default_factory=Optim)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    export: Export = field(default_factory=Export)
    tracker: Tracker = field(default_factory=Tracker)
    env: Variables = field(default_factory=dict)
