"""The embedder's training recipe."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from reid.datasets.loaders import ReidDatasetConfig
from reid.models.config import EmbedderConfig
from reid.models.siglip import INPUT_SIZE as SIGLIP_INPUT_SIZE
from reid.spec import REID_SPEC
from reid.training.losses import LossConfig
from reid.training.sampler import AugmentationType
from runtime.common.errors import UserError
from runtime.model_card import ModelCard
from runtime.model_resolver import find_torch_weights
from runtime.training.config import Recipe, read_recipe


class ReidRecipe(Recipe, EmbedderConfig):
    """docs/reference/training-recipes.md describes each key. A field's alias is its key in the YAML file."""

    training_datasets: Annotated[list[ReidDatasetConfig], Field(alias="sets")]
    test_datasets: Annotated[list[ReidDatasetConfig], Field(alias="test")] = Field(default=[])
    calibration_dataset: Annotated[ReidDatasetConfig | None, Field(alias="thresholds_from")] = None
    batch_size: Annotated[int, Field(alias="batch")] = 64
    height: int = 128  # pixels
    width: int = 64
    pretrained: Annotated[bool, Field(alias="imagenet")] = True
    augmentation: AugmentationType = "cameras"
    augmentation_strength: Annotated[float, Field(alias="strength")] = 1
    loss_config: Annotated[LossConfig, Field(alias="losses")] = LossConfig()
    flip_tta: Annotated[bool, Field(alias="mirror")] = False
    rerank: bool = False
    teacher: str = ""  # the name or path of an embedder to distill
    base_directory: Path | None = None  # contains the checkpoint of siglip2-base; by default it comes from the hub

    @model_validator(mode="after")
    def check_batch_shape(self) -> Self:
        if self.batch_size < 2:
            raise UserError(f"batch must be 2 or more, got {self.batch_size}")
        if self.height < 64 or self.height % 64:
            raise UserError(f"height must be a positive multiple of 64, got {self.height}")
        if self.width < 64 or self.width % 16:
            raise UserError(f"width must be a multiple of 16 and at least 64, got {self.width}")
        input_size = (self.height, self.width)
        if self.backbone == "siglip2-base-ensemble":
            raise UserError("the backbone siglip2-base-ensemble cannot be trained; train siglip2-base instead")
        if self.backbone == "siglip2-base" and input_size != SIGLIP_INPUT_SIZE:
            raise UserError(
                f"the backbone siglip2-base needs a height and width of {SIGLIP_INPUT_SIZE}, got {input_size}"
            )
        return self

    @model_validator(mode="after")
    def check_unlabeled_datasets(self) -> Self:
        if not self.teacher and any(dataset.layout == "unlabeled" for dataset in self.training_datasets):
            raise UserError("a set with the layout unlabeled needs a teacher")
        return self


def read_initial_card(recipe: ReidRecipe) -> ModelCard:
    """Return the card of the recipe's initial model, or an empty card if it has no initial model."""
    if not recipe.initial_model:
        return ModelCard()
    return find_torch_weights(REID_SPEC, recipe.initial_model).card


def read_reid_recipe(path: Path) -> ReidRecipe:
    """Read a recipe, in which the architecture, input size and `mirror` default to those of the `start_from` model.

    That applies to models that this project trained. Checkpoints of other projects only initialize a backbone.
    """
    recipe = read_recipe(ReidRecipe, path)
    card = read_initial_card(recipe)
    if card.training_steps is None:
        return recipe
    _, _, height, width = card.input_shape
    card_values = card.network | {"height": height, "width": width, "flip_tta": card.flip_tta}
    inherited_values = {name: value for name, value in card_values.items() if name not in recipe.model_fields_set}
    return recipe.replace_fields(**inherited_values)
