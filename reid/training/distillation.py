"""Train a student to reproduce a teacher's embeddings of augmented and synthesized people. No labels are needed.

The teacher labels each augmented crop once. A replay buffer lets the student, which is much faster, reuse it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reid.models.layers import BaseEmbedder
from reid.training.device_augmentation import apply_camera_augmentation, synthesize_identities
from reid.training.device_crops import CropSet, InputFormat, convert_to_float
from reid.training.recipe import ReidRecipe
from runtime.common.types import IntArray
from runtime.training.trainer import create_autocast, train_model

REPLAY_COUNT = 3  # the mean number of times that the student trains on each labeled crop
BUFFER_BATCH_COUNT = 256
SYNTHESIZED_FRACTION = 0.55
RELATIONAL_WEIGHT = 0.5
RELATIONAL_LOGIT_SCALE = 12.0
MASKED_LOGIT = -1e4


class ReplayBuffer:
    """A ring buffer of the student's uint8 inputs and the teacher's embeddings."""

    def __init__(self, capacity: int, size: tuple[int, int], dimensions: int, device: str) -> None:
        self._images = torch.empty(capacity, *size, 3, dtype=torch.uint8, device=device)
        self._targets = torch.empty(capacity, dimensions, device=device)
        self._added_count = 0

    def add_batch(self, images: Tensor, targets: Tensor) -> None:
        """`images` are RGB in [0, 1], NCHW."""
        rows = torch.arange(self._added_count, self._added_count + len(images), device=images.device)
        rows %= len(self._images)
        resized = functional.interpolate(images, self._images.shape[1:3], mode="bilinear")
        self._images[rows] = (resized * 255).round().byte().permute(0, 2, 3, 1)
        self._targets[rows] = targets
        self._added_count += len(images)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return images as RGB in [0, 1], NCHW, half of them flipped, and their targets."""
        rows = torch.randint(min(self._added_count, len(self._images)), (batch_size,), device=self._images.device)
        images = self._images[rows]
        images[: batch_size // 2] = images[: batch_size // 2].flip(2)
        return images.permute(0, 3, 1, 2) / 255, self._targets[rows]


def compute_distillation_loss(embeddings: Tensor, targets: Tensor) -> Tensor:
    """The cosine distance to normalized `targets`, plus the KL divergence of each crop's neighbors in the batch."""
    embeddings = functional.normalize(embeddings.float())

    def compute_neighbor_log_probabilities(batch: Tensor) -> Tensor:
        return (RELATIONAL_LOGIT_SCALE * batch @ batch.T).fill_diagonal_(MASKED_LOGIT).log_softmax(1)

    relational_loss = functional.kl_div(
        compute_neighbor_log_probabilities(embeddings),
        compute_neighbor_log_probabilities(targets),
        log_target=True,
        reduction="batchmean",
    )
    return 1 - (embeddings * targets).sum(1).mean() + RELATIONAL_WEIGHT * relational_loss


def train_student(
    student: BaseEmbedder,
    student_format: InputFormat,
    teacher: nn.Module,
    teacher_format: InputFormat,
    crop_sets: Sequence[CropSet],
    recipe: ReidRecipe,
    validate: Callable[[BaseEmbedder, int], dict[str, float]],
) -> None:
    """Train or resume. `validate` gets the student's EMA model and the step."""
    batch_size = recipe.batch_size
    images = torch.cat([crop_set.images for crop_set in crop_sets])
    device = images.device.type
    image_weights = np.concatenate(
        [np.full(len(crop_set.images), crop_set.sampling_weight / len(crop_set.images)) for crop_set in crop_sets]
    )
    probabilities = image_weights / image_weights.sum()
    labeled_count = max(2, batch_size // REPLAY_COUNT)
    synthesized_count = round(labeled_count * SYNTHESIZED_FRACTION)
    buffer = ReplayBuffer(BUFFER_BATCH_COUNT * batch_size, student_format.size, sum(student.sizes), device)
    teacher.to(device).eval()

    def augment_images(stored_batch: Tensor) -> Tensor:
        batch = convert_to_float(stored_batch, teacher_format.size)
        batch = torch.cat([synthesize_identities(batch[:synthesized_count]), batch[synthesized_count:]])
        return apply_camera_augmentation(batch, recipe.augmentation_strength)

    def embed_with_teacher(batch: Tensor) -> Tensor:
        with create_autocast(device):
            return functional.normalize(teacher(teacher_format.normalize_images(batch)).float())

    def embed_with_student(batch: Tensor) -> Tensor:
        with create_autocast(device):
            return student(student_format.normalize_images(batch))

    compile_function = torch.compile(dynamic=False, disable=device != "cuda")
    compiled_augmentation = compile_function(augment_images)
    compiled_teacher = compile_function(embed_with_teacher)
    compiled_student = compile_function(embed_with_student)

    def sample_indices(generator: np.random.Generator) -> IntArray:
        return generator.choice(len(images), labeled_count, p=probabilities)

    def compute_batch_loss(indices: IntArray) -> Tensor:
        with torch.no_grad():
            augmented = compiled_augmentation(images[torch.from_numpy(indices).to(device, non_blocking=True)])
            buffer.add_batch(augmented, compiled_teacher(augmented))
        inputs, targets = buffer.sample_batch(batch_size)
        return compute_distillation_loss(compiled_student(inputs), targets)

    train_model(student, sample_indices, compute_batch_loss, validate, recipe, device)
