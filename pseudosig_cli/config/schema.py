"""Every setting of a run, in sections. The defaults are the paper's for few labels.

`make docs` writes each field's docstring and defaults to docs/settings.md.
"""

import difflib
import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from pseudosig_cli.config.choices import Criterion
from pseudosig_cli.config.schedule import Schedule, StageKind, StoredModel
from pseudosig_cli.errors import PseudosigError

Settings = Mapping[str, Any]  # by documented key
ModelT = TypeVar("ModelT", bound=BaseModel)


class Tag(Enum):
    """Marks the settings on which a derived artifact depends."""

    SCHEDULE = auto()  # a stored schedule is valid only while these are unchanged
    PRETRAINING = auto()  # the cache key of a pretrained encoder
    TIME_DEPENDENT = auto()  # the default depends on the time limit or the stages; ablation variants copy the first's
    PATH = auto()


def parse_duration(value: Any) -> Any:
    """Convert 90, "90s", "15m" or "1h30m" to seconds."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?", value.lower().replace(" ", ""))
    if not match:
        raise ValueError("write a duration such as 90s, 15m or 1h30m")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _parse_fraction_or_source(value: Any) -> Any:
    if isinstance(value, str) and (Path(value).exists() or not re.fullmatch(r"-?[\d.]+", value)):
        return value
    if value is not None and not 0 < float(value) < 1:
        raise ValueError("give molecules, or a fraction between 0 and 1")
    return value and float(value)


def _wrap_name(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Section(StoredModel):
    model_config = ConfigDict(validate_by_name=False, coerce_numbers_to_str=True, use_attribute_docstrings=True)


class DataConfig(Section):
    labeled: Annotated[str, Tag.PATH] = "qm9"
    """The molecules with labels."""
    unlabeled: Annotated[str | None, Tag.PATH] = None
    """The pool. Any labels in it are ignored."""
    valid: Annotated[str | None, Tag.PATH] = None
    """The validation molecules."""
    test: Annotated[float | str | None, BeforeValidator(_parse_fraction_or_source), Tag.PATH] = None
    """The test molecules, or the fraction of the labels to hold out."""
    target: str | None = None
    """The label or labels to learn. By default, the only one, or else `homo`."""
    conditions: Annotated[list[str], BeforeValidator(_wrap_name)] = Field(default_factory=list, alias="condition")
    """Input columns on which the label depends, such as the solvent."""
    label_fraction: float | None = Field(None, gt=0, le=1)
    """The fraction of the labels to keep. The other molecules join the pool."""
    split_seed: NonNegativeInt = 0
    """The seed of the splits."""
    mix_geometries: bool = False
    """Whether to accept embedded geometries together with another kind or protocol."""
    allow_outliers: bool = False
    """Whether to accept labels that look mistyped."""
    cross_validate: Annotated[bool, Tag.TIME_DEPENDENT] = False
    """Whether cross-validation replaces the validation split."""


class ModelConfig(Section):
    backbone: Annotated[str, Tag.SCHEDULE, Tag.PRETRAINING] = "schnet"
    """The name of a backbone plug-in."""
    backbone_options: Annotated[dict[str, Any], Tag.SCHEDULE, Tag.PRETRAINING] = Field(default_factory=dict)
    """The backbone's options, as in `backbone_options.layers=3`."""
    init: Annotated[str | None, BeforeValidator(lambda value: None if value == "none" else value), Tag.PATH] = None
    """The initial weights: `builtin`, `none`, an encoder file or a run."""
    pooling: Literal["paper", "auto", "sum", "mean", "atom"] = "paper"
    """How atom features become a prediction; `auto` decides from the labels."""
    head: Literal["evidential", "gaussian", "point"] = "evidential"
    """The distribution that the network outputs."""
    evidence_penalty: NonNegativeFloat = 0.5
    """The weight λ of the regularizer in Eq. 4."""
    precision: Annotated[Literal["float32", "bfloat16"], Tag.PRETRAINING] = "float32"
    """The floating-point type for training."""

    @property
    def scope(self) -> Literal["molecule", "atom"]:
        return "atom" if self.pooling == "atom" else "molecule"


class OptimizerConfig(Section):
    optimizer: Annotated[Literal["adam", "muon"], Tag.PRETRAINING] = "adam"
    """The optimizer of all stages."""
    learning_rate: PositiveFloat = 1e-3
    """The learning rate at the start of each stage on the labels."""
    learning_rate_halving_epochs: Annotated[PositiveFloat | None, Tag.SCHEDULE] = Field(15, alias="halve_every")
    """The epochs between halvings of the learning rate. With `null`, it decays linearly."""
    weight_decay: Annotated[NonNegativeFloat, Tag.PRETRAINING] = 0.0
    """The decoupled weight decay."""
    clip_norm: Annotated[PositiveFloat | None, Tag.PRETRAINING] = None
    """The maximum norm of the gradient."""
    batch_size: Annotated[int, Tag.SCHEDULE, Tag.PRETRAINING] = Field(128, ge=2)
    """The number of molecules in a batch."""
    supervised_epochs: Annotated[PositiveFloat, Tag.SCHEDULE] = Field(300, alias="first_epochs")
    """The epochs on the labels alone, for the student and for each teacher."""


class EpisodeConfig(Section):
    episodes: Annotated[NonNegativeInt, Tag.SCHEDULE] = 15
    """The maximum number of pseudo-labeling episodes."""
    episode_epochs: Annotated[PositiveFloat, Tag.SCHEDULE] = 50
    """The epochs over the labels and the pool in each episode."""
    patience: PositiveInt | None = 3
    """The episodes without improvement after which training stops. With `null`, it never stops early."""
    allow_supervised_checkpoint: bool = Field(True, alias="keep_first_stage")
    """Whether the model from before the episodes may be chosen as the best."""
    use_pool: Annotated[bool, Tag.PRETRAINING] = True
    """Whether to use the pool. If false, the same schedule runs on the labels alone."""
    labeled_batch_fraction: float = Field(0.5, gt=0, lt=1, alias="labeled_share")
    """The fraction of an episode's batch that has true labels."""
    weighting: Literal["epistemic", "likelihood", "total", "aleatoric", "uniform"] = "epistemic"
    """The weights of pseudo-labels; `likelihood` is Eq. 14 and `total` is Eq. 15."""
    labeled_position_noise: NonNegativeFloat = 0.0
    """The standard deviation, in Å, of the noise that episodes add to the coordinates of labeled molecules."""
    pool_position_noise: NonNegativeFloat = 0.0
    """The same for pool molecules. Their pseudo-labels are computed without noise."""
    relabel: Literal["episode", "epoch"] = "episode"
    """How often the pool is labeled again."""
    reinitialize_student: bool = Field(False, alias="fresh_student")
    """Whether each episode starts from new weights."""
    select: Criterion | None = None
    """The criterion that chooses pseudo-labels for the episodes."""
    selection_fraction: float = Field(0.5, gt=0, le=1, alias="select_share")
    """The fraction of the pool that `select` has chosen by the last episode."""


EPISODE_KEYS = frozenset(EpisodeConfig.model_validate({}).model_dump())


class ProxyConfig(Section):
    proxy: Annotated[str, Tag.SCHEDULE, Tag.PRETRAINING] = "none"
    """The cheap labels: `xtb`, `none` or the name of a label."""
    auxiliary_method_fraction: Annotated[float, Tag.PRETRAINING] = Field(0.2, ge=0, le=1, alias="second_opinions")
    """The fraction of the warm start's molecules that also get GFN1 and IPEA1 labels."""
    pretraining_epochs: Annotated[NonNegativeFloat, Tag.SCHEDULE, Tag.TIME_DEPENDENT] = Field(0, alias="warm_epochs")
    """The epochs of the warm start on proxy labels."""
    pretraining_learning_rate: Annotated[PositiveFloat, Tag.PRETRAINING] = Field(3e-3, alias="warm_learning_rate")
    """The learning rate at the start of the warm start."""
    reuse_cached_encoder: bool = Field(True, alias="reuse_warm_start")
    """Whether to reuse a cached warm start with 3/4 of the steps, or one worth a third of the time limit."""
    frozen_fraction: Annotated[float, Tag.TIME_DEPENDENT] = Field(0, ge=0, le=1, alias="frozen_share")
    """The leading fraction of the backbone's weights that fine-tuning leaves unchanged."""
    teacher_count: Annotated[int, Tag.SCHEDULE, Tag.TIME_DEPENDENT] = Field(0, ge=0, le=10, alias="teachers")
    """The number of networks that are fine-tuned, each without one fold."""
    correction: Annotated[bool, Tag.PRETRAINING] = True  # decides which labeled molecules get the auxiliary methods
    """Whether recipe `auto` fits the kernel model."""
    full_correction: Annotated[bool, Tag.PRETRAINING, Tag.TIME_DEPENDENT] = False
    """Whether the kernel model reads GFN1 and IPEA1 as well as GFN2."""
    solvation: Annotated[bool, Tag.TIME_DEPENDENT] = False
    """Whether the kernel model reads xTB's solvation energy."""


class RunConfig(ProxyConfig, EpisodeConfig, OptimizerConfig, ModelConfig, DataConfig):
    recipe: Literal["auto", "paper", "supervised"] = "auto"
    """The set of defaults."""
    seed: Annotated[NonNegativeInt, Tag.PRETRAINING] = 0
    """The seed of the initial weights, the batches and the folds."""
    time_limit: Annotated[PositiveFloat | None, BeforeValidator(parse_duration), Tag.SCHEDULE] = None
    """The time for the whole command, such as `90s`, `15m` or `1h30m`."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    schedule: Schedule | None = None
    """A run's steps, which are repeated unless the data or a setting that determines them changed."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        weightings = {"gaussian": ("aleatoric", "uniform"), "point": ("uniform",)}.get(self.head)
        conflicts = {
            f"the {self.head} head allows only weighting {' or '.join(weightings or ())}": (
                weightings and self.weighting not in weightings
            ),
            "relabel=epoch needs weighting=uniform": self.relabel == "epoch" and self.weighting != "uniform",
            "teachers must be 0, or at least 2 to cross-validate": self.teacher_count == 1,
            "a warm start needs pooling auto, sum or mean": self.has_pretraining and self.pooling == "paper",
            f"recipe {self.recipe} uses no proxy labels: use --recipe auto": (
                self.proxy != "none" and not (self.pretraining_epochs or self.teacher_count) and self.recipe != "auto"
            ),
            "cross_validate=true needs recipe auto and no --valid": self.cross_validate
            and (self.recipe != "auto" or self.valid),
            "--select chooses pseudo-labels for episodes, and episodes=0": self.select and not self.episodes,
        }
        for message, is_violated in conflicts.items():
            if is_violated:
                raise ValueError(message)
        return self

    @classmethod
    def get_tagged_keys(cls, tag: Tag) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items() if tag in field.metadata]

    def to_settings(self, tag: Tag | None = None) -> dict[str, Any]:
        """Return all settings, or those with `tag`, as JSON values by documented key."""
        settings = self.model_dump(mode="json")
        return {key: settings[key] for key in self.get_tagged_keys(tag)} if tag else settings

    def get_frozen_fraction(self, kind: StageKind) -> float:
        """Return the fraction of the backbone's weights that a stage of this `kind` leaves unchanged."""
        return self.frozen_fraction if self.is_finetuning and kind in (StageKind.TEACHER, StageKind.SUPERVISED) else 0

    @property
    def has_pretraining(self) -> bool:
        return self.proxy != "none" and self.pretraining_epochs > 0

    @property
    def is_finetuning(self) -> bool:
        """Whether training on the labels starts from trained weights."""
        return self.has_pretraining or bool(self.init)

    @property
    def has_kernel_model(self) -> bool:
        return self.correction and (self.recipe == "auto" or (self.proxy != "none" and self.teacher_count > 0))

    @property
    def kernel_uses_auxiliary_methods(self) -> bool:
        return (
            self.has_kernel_model
            and self.full_correction
            and self.proxy == "xtb"
            and self.auxiliary_method_fraction > 0
        )


def validate_settings(schema: type[ModelT], settings: Settings, prefix: str = "") -> ModelT:
    """Validate `settings`, and report pydantic's first error as one sentence with `prefix` before the key."""
    try:
        return schema.model_validate(settings)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            known_keys = [field.alias or name for name, field in schema.model_fields.items()]
            matches = difflib.get_close_matches(key, known_keys, 1)
            hint = f"Did you mean {prefix + matches[0]!r}?" if matches else f"Known: {', '.join(known_keys)}."
            raise PseudosigError(f"Unknown setting {prefix + key!r}. {hint}") from None
        subject = f"Setting {prefix}{key}={error['input']!r}" if key else "Settings conflict"
        raise PseudosigError(f"{subject}: {error['msg'].removeprefix('Value error, ')}.") from None
