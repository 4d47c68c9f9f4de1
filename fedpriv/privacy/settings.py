"""The `[privacy]` table."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpriv.privacy.encoding import MOST_VALUE_BITS
from fedpriv.privacy.events import Adjacency
from fedpriv.settings.base import Count, Decay, NonNegative, OnlyWith, Positive, Settings

Mode = Literal["none", "central", "local", "distributed", "correlated"]

# dp-accounting answers infinity near 1e-15, where its own truncation takes over.
SMALLEST_DELTA = 1e-12
# Updates travel as float32, which loses its precision under 1e-38.
SMALLEST_CLIP_NORM = 1e-20
# Past this the accountant takes minutes.
MOST_ROUNDS = 10**6

_PRIVATE = OnlyWith("mode", "central", "local", "distributed", "correlated")
_CENTRAL = OnlyWith("mode", "central")
_CORRELATED = OnlyWith("mode", "correlated")
_ADAPTIVE = OnlyWith("clipping", "adaptive")
_MASKED_KEYS = ("min_cohort", "masks")
SECURE_SUM_KEYS = ("dropout_share", "colluding_share", "value_bits", "modulus_bits", *_MASKED_KEYS)

ClipNorm = Annotated[Positive, Field(ge=SMALLEST_CLIP_NORM)]
ValueBits = Annotated[int, Field(ge=2, le=MOST_VALUE_BITS)]


class PrivacySettings(Settings):
    """What the user asks for. `fedpriv.privacy.plan` fills in what is None."""

    alternatives = (("epsilon", "noise_multiplier"),)

    mode: Mode
    unit: Literal["client", "record", "person"] = "client"
    clients_per_person: Annotated[Count | None, OnlyWith("unit", "person")] = None
    adjacency: Annotated[Adjacency | None, _PRIVATE] = None
    epsilon: Annotated[Positive | None, _PRIVATE] = None
    noise_multiplier: Annotated[NonNegative | None, _PRIVATE] = None
    delta: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, _PRIVATE] = None
    randomizer: str = "gaussian"
    randomizer_options: dict[str, Any] | None = None
    server_noise: Annotated[str | None, _CENTRAL] = None
    server_noise_options: Annotated[dict[str, Any] | None, _CENTRAL] = None
    encoder: str | None = None
    encoder_options: dict[str, Any] | None = None
    clip_norm: ClipNorm | None = None
    clipping: Annotated[Literal["fixed", "adaptive"], _PRIVATE] = "fixed"
    clip_quantile: Annotated[float, Field(gt=0, lt=1), _ADAPTIVE] = 0.5
    clip_learning_rate: Annotated[float, Field(gt=0, le=10), _ADAPTIVE] = 0.2
    clip_count_std: Annotated[Positive | None, _ADAPTIVE] = None
    max_participations: Annotated[Count | None, _PRIVATE] = None
    client_budget: Annotated[Positive | None, _PRIVATE] = None
    correlated_multiplier: Annotated[NonNegative | None, _CORRELATED] = None
    colluding: Annotated[Annotated[int, Field(ge=0)] | None, _CORRELATED] = None
    secure_aggregation: bool | None = None
    dropout_share: Decay | None = None
    colluding_share: Decay | None = None
    value_bits: ValueBits | None = None
    modulus_bits: Literal[32, 64] = 32
    min_cohort: Count | None = None
    masks: Literal["auto", "pairwise", "simulated"] = "auto"
    randomness: Literal["seeded", "secure"] = "seeded"

    @classmethod
    def unmet_condition(cls, key: str, table: Mapping[str, Any]) -> OnlyWith | None:
        if key not in SECURE_SUM_KEYS:
            return super().unmet_condition(key, table)
        modes = ("distributed", "correlated") if key in _MASKED_KEYS else ("distributed",)
        if table.get("secure_aggregation") is True or table.get("mode") in modes:
            return None
        return OnlyWith("mode", *modes, otherwise="privacy.secure_aggregation is true")

    @property
    def sums_securely(self) -> bool:
        return self.mode == "distributed" or bool(self.secure_aggregation)

    @property
    def noise_is_on_the_sum(self) -> bool:
        return self.mode in ("central", "distributed")

    @property
    def uses_pairwise_masks(self) -> bool:
        return self.mode == "correlated" and (
            self.masks == "pairwise" or self.randomness == "secure"
        )

    @field_validator("delta")
    @classmethod
    def _delta_can_be_priced(cls, delta: float | None) -> float | None:
        if delta is not None and 0 < delta < SMALLEST_DELTA:
            raise ValueError(
                f"is too small for the accountant to price. Set it to at least {SMALLEST_DELTA}."
            )
        return delta

    @model_validator(mode="after")
    def _options_have_their_part(self) -> Self:
        for key in ("server_noise", "encoder"):
            if getattr(self, f"{key}_options") and not getattr(self, key):
                raise ValueError(
                    f"privacy.{key}_options has no effect without privacy.{key}. Set that, or "
                    "remove the options."
                )
        return self

    @model_validator(mode="after")
    def _noise_is_chosen(self) -> Self:
        if self.mode != "none" and self.epsilon is None and self.noise_multiplier is None:
            raise ValueError(
                f'privacy.mode = "{self.mode}" needs an amount of noise. Set privacy.epsilon, '
                "the target for the whole run, or privacy.noise_multiplier."
            )
        if self.epsilon is not None and self.client_budget is not None:
            raise ValueError(
                f"privacy.client_budget = {self.client_budget} goes with privacy.noise_multiplier: "
                f"privacy.epsilon = {self.epsilon} is already each client's budget. Remove one."
            )
        return self
