"""The detector's training recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from detector.training.annotations import DetectionDatasetConfig
from detector.training.crop_sampler import CropConfig
from runtime.common.errors import UserError
from runtime.training.config import Recipe


class DetectorRecipe(Recipe):
    """docs/reference/training-recipes.md describes each key. A field's alias is its key in the YAML file."""

    training_datasets: Annotated[list[DetectionDatasetConfig], Field(alias="sets")]
    validation_datasets: Annotated[list[DetectionDatasetConfig], Field(alias="validation")] = Field(default=[])
    crop_configs: Annotated[list[CropConfig], Field(alias="crops")] = Field(default=[])
    variant: Annotated[Literal["yolov7-nano", "yolov7-tiny", "yolov7"], Field(alias="size")] = "yolov7-nano"
    attention: bool = True
    occlusion_probability: Annotated[float, Field(alias="hide")] = 0
    average_with: str | None = None  # the name or path of a model whose weights are averaged with the result
    rotation_probability: Annotated[float, Field(alias="rotate")] = 0
    low_light_probability: Annotated[float, Field(alias="low_light")] = 0
    max_seconds: float | None = None  # selects detector.training.timed_training
    worker_count: Annotated[int, Field(alias="workers")] = 4  # augmentation processes; only with max_seconds
    cuda_graphs: bool = True  # only with max_seconds

    @model_validator(mode="after")
    def check_time_limit(self) -> Self:
        if self.max_seconds is not None:
            self.require_positive("max_seconds", "worker_count")
            if self.variant != "yolov7-nano" or self.optimizer == "sgd":
                raise UserError(
                    "max_seconds needs the size yolov7-nano and the optimiser muon or adam, "
                    f"got {self.variant} and {self.optimizer}"
                )
        return self
