"""Choose between the CPU and a GPU."""

from typing import Literal

from runtime.backends.acceleration import summarize_error
from runtime.backends.cuda_driver import is_driver_installed
from runtime.common.errors import UserError

Device = Literal["cpu", "cuda"]
DeviceChoice = Literal["auto", "cpu", "cuda"]


def choose_device(choice: DeviceChoice) -> Device:
    """Resolve "auto" to a device. Raise UserError if `choice` is "cuda" and PyTorch cannot use a GPU."""
    if choice == "cpu":
        return "cpu"
    failure_reason = find_cuda_problem()
    if failure_reason and choice == "cuda":
        raise UserError(f"the device cuda is unusable: {failure_reason}")
    return "cpu" if failure_reason else "cuda"


def find_cuda_problem() -> str:
    """Return why PyTorch cannot use a GPU, or an empty string if it can."""
    # Check for the driver first, because importing torch takes seconds.
    if not is_driver_installed():
        return "no NVIDIA driver is installed"
    try:
        import torch
    except (ImportError, OSError) as error:  # its CUDA libraries may not match the driver
        return f"torch cannot be imported: {summarize_error(error)}"
    return "" if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU that it can use"
