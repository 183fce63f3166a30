"""Training recipes: YAML files that are validated into pydantic models."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, PydanticKnownError

from runtime.common.errors import UserError

NO_BREAK_SPACE = "\xa0"
EMPTY_VALUES = ("", "~", "null")
# The first word of a pydantic error type, such as "int_parsing" -> the type's name in error messages.
TYPE_NAMES = {"int": "int", "float": "float", "bool": "bool", "string": "str", "list": "list", "model": "mapping"}


class RecipeSection(BaseModel):
    """The base of a recipe and of each section nested in it.

    A field's alias is its public key in YAML files, and Python code uses its name. A validator may raise UserError,
    which reaches the caller unchanged.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, validate_by_alias=True)

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the public keys in the order of the fields."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    def replace_fields(self, **fields: Any) -> Self:
        """Return a validated copy with new values for `fields`, which are given by field name."""
        explicit_fields = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(explicit_fields | fields)

    def require_positive(self, *field_names: str) -> None:
        """Raise UserError, naming the public key, unless each of these fields is greater than 0."""
        for name in field_names:
            value = getattr(self, name)
            if not value > 0:
                key = type(self).model_fields[name].alias or name
                raise UserError(f"{key} must be set above 0, got {value}")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any, info: ValidationInfo) -> Any:
        """In a file, reject every key that is not public, with an error that lists this section's keys."""
        is_from_file = bool(info.context and info.context.get("is_from_file"))
        if is_from_file and isinstance(values, dict):
            known_keys = cls.list_keys()
            for key in values:
                if key not in known_keys:
                    message = "unknown setting '{key}'; the settings are {known_keys}"
                    raise PydanticCustomError("unknown_key", message, {"key": key, "known_keys": ", ".join(known_keys)})
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, info: ValidationInfo) -> Any:
        """Ignore the case of choices, accept only true and false as booleans, and reject an empty required list."""
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, list) and not value and field.is_required():
            raise PydanticKnownError("missing")
        if get_origin(field.annotation) is Literal:
            choices = get_args(field.annotation)
            choice = str(value).lower()
            if choice not in choices:
                raise PydanticCustomError("unknown_choice", "unknown choice", {"choices": ", ".join(choices)})
            return choice
        if field.annotation is bool and str(value).lower() not in ("true", "false"):
            raise PydanticKnownError("bool_parsing")
        return value


Section = TypeVar("Section", bound=RecipeSection)


class Recipe(RecipeSection):
    """The settings of every training run. Paths are relative to the working directory."""

    output_directory: Annotated[Path, Field(alias="out")]
    steps: int
    optimizer: Annotated[Literal["muon", "adam", "sgd"], Field(alias="optimiser")] = "muon"
    muon_learning_rate: Annotated[float, Field(alias="muon_rate")] = 0  # with muon: for the dense kernels
    adamw_learning_rate: Annotated[float, Field(alias="adamw_rate")] = 0  # with muon: for all other parameters
    learning_rate: Annotated[float, Field(alias="rate")] = 0  # with adam and sgd
    weight_decay: float = 5e-4  # with adam and sgd
    warmup_steps: int = 100
    # The fractions of the run at which the learning rates are divided by 10.
    lr_milestones: Annotated[list[float], Field(alias="drops")] = []
    frozen_modules: Annotated[list[str], Field(alias="frozen")] = []
    # The final fraction of the run, in which batch norms use their running statistics.
    freeze_bn_fraction: Annotated[float, Field(alias="fixed_norms")] = 0
    validation_count: Annotated[int, Field(alias="checks")] = 5
    int8: bool = False
    seed: int = 0
    initial_model: Annotated[str, Field(alias="start_from")] = ""  # a model's name or path

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        self.require_positive("steps", "validation_count")
        if self.optimizer == "muon":
            self.require_positive("muon_learning_rate", "adamw_learning_rate")
        else:
            self.require_positive("learning_rate")
        return self

    @property
    def model_path(self) -> Path:
        """The path of the trained ONNX model, which is named after the output directory."""
        return self.output_directory / f"{self.output_directory.resolve().name}.onnx"

    def get_model_file(self, device: str) -> str:
        """Return the path of the trained model in the format that runs fastest on `device`."""
        return str(self.model_path.with_suffix(".safetensors" if device == "cuda" else ".onnx"))


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping with every scalar as text, since YAML would parse 0123 as 83. Empty values become None."""
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except yaml.MarkedYAMLError as error:
        line_number, cause = _diagnose_syntax_error(error)
        raise UserError(f"{path} is not valid YAML at line {line_number}: {cause}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`")
    return {key: None if value in EMPTY_VALUES else value for key, value in content.items()}


def _diagnose_syntax_error(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    """Return the line number and the cause. Unlike str(error), this does not quote the line, which may be a secret."""
    error_line_number = error.problem_mark.line + 1 if error.problem_mark else 1
    parsed_lines = getattr(error.problem_mark, "buffer", "").splitlines()[:error_line_number]
    for line_number, line in enumerate(parsed_lines, 1):
        # YAML treats a no-break space as a letter, so the error may be reported several lines later.
        if NO_BREAK_SPACE in line.partition("#")[0]:
            return line_number, "the line contains a no-break space; type a plain space instead"
    if "'\\t'" in str(error.problem):
        return error_line_number, "the line contains a tab; type spaces instead"
    return error_line_number, str(error.problem)


def read_recipe(recipe_type: type[Section], path: Path) -> Section:
    """Read and validate a recipe. Its `model_fields_set` has the fields that the file or its bases set."""
    values = _read_with_bases(path, ())
    try:
        return recipe_type.model_validate(values, context={"is_from_file": True})
    except ValidationError as error:
        raise UserError(_describe_validation_errors(path, error.errors())) from None


def _read_with_bases(path: Path, extending_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Merge the file at `path` over the recipe that its key `extends` names, relative to `path`."""
    resolved_path = path.resolve()
    if resolved_path in extending_paths:
        raise UserError(f"{path} extends itself")
    overrides = read_yaml(path)
    values: dict[str, Any] = {}
    if "extends" in overrides:
        base_path = path.parent / str(overrides.pop("extends"))
        values = _read_with_bases(base_path, (*extending_paths, resolved_path))
    for key, value in overrides.items():
        is_nested_section = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if is_nested_section else value
    return {key: value for key, value in values.items() if value is not None}


def _describe_validation_errors(path: Path, errors: list[ErrorDetails]) -> str:
    """Describe the first error, with the keys that lead to it. All missing keys of its section are listed together."""
    first_error = errors[0]
    error_type = first_error["type"]
    keys = [key for key in first_error["loc"] if isinstance(key, str)]
    if error_type == "missing":
        section = first_error["loc"][:-1]
        missing_keys = [
            str(error["loc"][-1]) for error in errors if error["type"] == "missing" and error["loc"][:-1] == section
        ]
        return ": ".join([str(path), *keys[:-1], f"{', '.join(missing_keys)} must be set"])

    value = first_error["input"]
    type_name = TYPE_NAMES.get(error_type.partition("_")[0])
    if error_type == "unknown_key":
        cause = first_error["msg"]
    elif error_type == "unknown_choice":
        cause = f"{value!r} is not one of {first_error['ctx']['choices']}"
    elif type_name:
        cause = f"{value!r} is not a valid {type_name}"
    else:
        cause = f"{value!r} is not valid: {first_error['msg']}"
    return ": ".join([str(path), *keys, cause])
