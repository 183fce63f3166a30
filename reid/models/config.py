"""The options that select an embedder's architecture."""

from typing import Any, Literal

from pydantic import Field

from runtime.training.config import RecipeSection

AttentionType = Literal["false", "pam", "eca", "true", "eca-pam", "pam+eca"]
"""`true` is PAM followed by ECA, `eca-pam` the reverse order, and `pam+eca` the mean of both in parallel."""


class EmbedderConfig(RecipeSection):
    """The field names are recipe keys, which docs/reference/training-recipes.md describes, and model card keys."""

    backbone: str = "resnet18-stripes"
    attention: AttentionType = "true"
    attention_after: list[int] = Field(default=[4])  # stage numbers, from 1 to 4
    residual_attention: bool = False
    mas: bool = False  # multiscale attention
    stripes: int = 0
    fine_stripes: bool = False
    head: Literal["parts", "torchreid"] = "parts"

    @property
    def network_options(self) -> dict[str, Any]:
        """The `network` entry of a model card. It omits the fields that a subclass adds."""
        return self.model_dump(by_alias=True, include=set(EmbedderConfig.model_fields))
