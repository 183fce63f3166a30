"""Initialize a network for training from the weights of an existing model."""

from safetensors.torch import load_file
from torch import nn

from runtime.common.errors import UserError
from runtime.model_resolver import find_torch_weights
from runtime.model_spec import ModelSpec


def load_initial_weights(
    network: nn.Module, spec: ModelSpec, model: str, optional_layer_types: tuple[type[nn.Module], ...]
) -> None:
    """Load the weights of `model`, a name or a path, into `network`. Unused tensors, such as another head, are ignored.

    A layer of a type in `optional_layer_types` retains its initialization unless `model` has it with the same shapes.
    """
    weights = find_torch_weights(spec, model)
    stored_state = load_file(weights.path)
    for name, layer in network.named_modules():
        if isinstance(layer, optional_layer_types):
            layer_state = layer.state_dict(prefix=f"{name}.")
            is_stored = all(
                key in stored_state and stored_state[key].shape == tensor.shape for key, tensor in layer_state.items()
            )
            if not is_stored:
                stored_state |= layer_state
    try:
        network.load_state_dict({key: stored_state[key] for key in network.state_dict()})
    except (KeyError, RuntimeError):
        raise UserError(f"{model} is another network than the recipe's: it has {weights.card.network}") from None
