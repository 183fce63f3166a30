"""Read third-party PyTorch checkpoints without executing any code that they reference."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.common.errors import UserError

# The globals that a checkpoint may reference besides tensors. They are never imported: each becomes a PickledObject.
ALLOWED_GLOBAL_PREFIXES = (
    "models.",
    "yolov7_package.models.",
    "ultralytics.",
    "torch.nn.",
    "torchvision.",
    "numpy.",
    "pathlib.",
    "argparse.",
    "builtins.getattr",
)
NUMPY_SCALAR_GLOBALS = ["numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"]


class PickledObject:
    """A stub for an instance of the class `class_name`. It has the instance's attributes in `state`, and no methods."""

    class_name = ""

    def __new__(cls, *arguments: object) -> "PickledObject":
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        self.state: dict[str, Any] = {}

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}

    def iterate_modules(self, prefix: str = "") -> Iterator[tuple[str, "PickledObject"]]:
        """Yield the key prefix and stub of the pickled module and each descendant, like `nn.Module.named_modules`."""
        yield prefix, self
        for name, module in self.state.get("_modules", {}).items():
            if isinstance(module, PickledObject):
                yield from module.iterate_modules(f"{prefix}{name}.")

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return the parameters and buffers of the pickled module, like `nn.Module.state_dict`."""
        state_dict = {}
        for prefix, module in self.iterate_modules():
            tensors = module.state.get("_parameters", {}) | module.state.get("_buffers", {})
            for name, tensor in tensors.items():
                if tensor is not None:
                    state_dict[prefix + name] = tensor.detach()
        return state_dict


def read_checkpoint(path: Path) -> Any:
    """Return the content of a checkpoint, with a PickledObject for each instance of a class other than a tensor."""
    try:
        if zipfile.is_zipfile(path):
            global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        else:  # The format from before PyTorch 1.6 cannot be scanned.
            global_names = NUMPY_SCALAR_GLOBALS
        for name in global_names:
            if not name.startswith(ALLOWED_GLOBAL_PREFIXES):
                raise UserError(f"{path} was not loaded: it asks for {name}, which is no part of a network")
        stub_classes = [(type("PickledObject", (PickledObject,), {"class_name": name}), name) for name in global_names]
        with torch.serialization.safe_globals([*stub_classes]):
            return torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError):
        raise UserError(f"{path} is damaged, or is not a PyTorch checkpoint of plain weights") from None


def match_tensors_by_order(
    target_state: dict[str, Tensor], source_state: dict[str, Tensor]
) -> dict[str, Tensor] | None:
    """Return the tensors of `source_state` under the keys of `target_state`, ignoring scalars.

    Return None unless both list the same shapes in the same order.
    """
    target_shapes = {key: tensor.shape for key, tensor in target_state.items() if tensor.ndim}
    source_tensors = [tensor for tensor in source_state.values() if tensor.ndim]
    if list(target_shapes.values()) != [tensor.shape for tensor in source_tensors]:
        return None
    return dict(zip(target_shapes, source_tensors, strict=True))
