"""Reading recipes, and the recipes in configs/."""

import re
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from detector.training.recipe import DetectorRecipe
from reid.training.recipe import ReidRecipe
from runtime.common.errors import UserError
from runtime.model_card import read_card
from runtime.model_registry import WEIGHTS_DIRECTORY
from runtime.training.config import Recipe, RecipeSection, read_recipe
from tests.support.processes import REPOSITORY_ROOT

CONFIG_DIRECTORY = REPOSITORY_ROOT / "configs"
BASE_RECIPE = "out: run\nsteps: 1\nmuon_rate: 1e-3\nadamw_rate: 0.1\nsets: [{folder: images}]\n"


class ExampleDataset(RecipeSection):
    directory: Annotated[Path, Field(alias="folder")]
    label: str = ""


class ExampleRecipe(Recipe):
    datasets: Annotated[list[ExampleDataset], Field(alias="sets")]
    test: ExampleDataset | None = None


def read_example_recipe(overrides):
    Path("base.yaml").write_text(BASE_RECIPE)
    Path("recipe.yaml").write_text(f"extends: base.yaml\n{overrides}")
    return read_recipe(ExampleRecipe, Path("recipe.yaml"))


def test_values_are_parsed_from_text_by_field_type():
    recipe = read_example_recipe("seed: 0123\nint8: TRUE\noptimiser: Muon\ntest: {folder: 2024, label: 0123}")
    assert (recipe.seed, recipe.int8, recipe.optimizer, recipe.muon_learning_rate) == (123, True, "muon", 0.001)
    assert recipe.test == ExampleDataset(directory=Path("2024"), label="0123")


def test_dump_by_alias_gives_the_public_keys():
    dumped = read_example_recipe("").model_dump(mode="json", by_alias=True)
    assert list(dumped) == ExampleRecipe.list_keys()
    assert (dumped["out"], dumped["sets"]) == ("run", [{"folder": "images", "label": ""}])


def test_replace_fields_validates_and_tracks_explicit_fields():
    recipe = read_example_recipe("")
    assert recipe.replace_fields(seed=3).model_fields_set - recipe.model_fields_set == {"seed"}
    with pytest.raises(UserError, match="checks must be set above 0"):
        recipe.replace_fields(validation_count=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimiser: lion", "recipe.yaml: optimiser: 'lion' is not one of muon, adam, sgd"),
        ("optimiser: sgd", "rate must be set above 0"),
        ("steps: many", "recipe.yaml: steps: 'many' is not a valid int"),
        ("int8: yes", "recipe.yaml: int8: 'yes' is not a valid bool"),
        ("drops: [0.5, late]", "recipe.yaml: drops: 'late' is not a valid float"),
        ("frozen: stem", "recipe.yaml: frozen: 'stem' is not a valid list"),
        ("test: images", "recipe.yaml: test: 'images' is not a valid mapping"),
        ("out: [a]", "recipe.yaml: out: ['a'] is not"),
        ("out:\nsteps:", "recipe.yaml: out, steps must be set"),
        ("sets: []", "recipe.yaml: sets must be set"),
        ("sets: [{label: a}]", "recipe.yaml: sets: folder must be set"),
        ("stesp: 3", "recipe.yaml: unknown setting 'stesp'; the settings are out, steps, optimiser, muon_rate"),
        ("learning_rate: 3", "recipe.yaml: unknown setting 'learning_rate'"),
        ("test: {directory: a}", "recipe.yaml: test: unknown setting 'directory'; the settings are folder, label"),
        ("seed:\t[", "recipe.yaml is not valid YAML at line 2: the line contains a tab"),
    ],
)
def test_invalid_recipe_error_names_the_key_and_cause(overrides, message):
    with pytest.raises(UserError, match=f"^{re.escape(message)}"):
        read_example_recipe(overrides)


def test_cyclic_extends_is_rejected():
    Path("recipe.yaml").write_text("extends: recipe.yaml")
    with pytest.raises(UserError, match="extends itself"):
        read_recipe(Recipe, Path("recipe.yaml"))


def test_extends_merges_nested_sections():
    recipe = read_recipe(ReidRecipe, CONFIG_DIRECTORY / "reid/multi-attention/loss-identity-triple.yaml")
    assert (recipe.loss_config.center_weight, recipe.loss_config.centers_per_person, recipe.height) == (0, 10, 384)


@pytest.mark.parametrize(
    ("recipe_type", "recipe_path", "model_name"),
    [
        (DetectorRecipe, "detector/yolov7-nano/stage6.yaml", "yolov7-nano"),
        (ReidRecipe, "reid/resnet18-stripes/stage2.yaml", "resnet18-stripes"),
    ],
)
def test_final_stage_recipe_matches_the_bundled_card(recipe_type, recipe_path, model_name):
    values = read_recipe(recipe_type, CONFIG_DIRECTORY / recipe_path).model_dump(by_alias=True)
    card = read_card(WEIGHTS_DIRECTORY / f"{model_name}.onnx")
    assert card.training_steps == values["steps"]
    assert card.network == {key: values[key] for key in card.network}


@pytest.fixture(scope="module")
def shipped_recipes():
    recipe_types = {"detector": DetectorRecipe, "reid": ReidRecipe}
    return {
        task: [read_recipe(recipe_type, path) for path in (CONFIG_DIRECTORY / task).rglob("*.yaml")]
        for task, recipe_type in recipe_types.items()
    }


def test_shipped_recipes_have_distinct_output_directories(shipped_recipes):
    recipe_paths = [path for path in CONFIG_DIRECTORY.rglob("*.yaml") if path.stem != "crosscam"]
    output_directories = {recipe.output_directory for recipes in shipped_recipes.values() for recipe in recipes}
    assert len(output_directories) == len(recipe_paths)
