"""Batched augmentation on the device. Images are RGB in [0, 1], NCHW; each has independent random parameters."""

import torch
from torch import Tensor
from torch.nn import functional

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
TRUNCATION_PROBABILITY = 0.12
BACKGROUND_PROBABILITY = 0.2
OCCLUSION_PROBABILITY = 0.35
COLOR_CAST_PROBABILITY = 0.2
GRAY_PROBABILITY = 0.05
DEGRADATION_PROBABILITY = 0.3
DEGRADED_HEIGHTS = (96, 64, 48)


def apply_camera_augmentation(images: Tensor, strength: float) -> Tensor:
    """Apply changes that preserve the identity: framing, background, occlusion, lighting and resolution."""
    distractors = _shuffle_batch(images)
    images = _replace_background(images, distractors, BACKGROUND_PROBABILITY * strength)
    images = _apply_random_affine(images, strength)
    images = _occlude_rectangle(images, distractors)
    images = _apply_illumination_jitter(images, strength)
    return _degrade_resolution(images, DEGRADATION_PROBABILITY * strength)


def synthesize_identities(images: Tensor) -> Tensor:
    """Apply changes that make a new person for a teacher to label: other colors, another lower body, or a blend."""
    y, _ = _get_coordinates(images)
    recolored = torch.where(_sample_mask(images, 0.5), images.roll(1, 1), images.roll(2, 1))
    recolored = torch.where(_sample_mask(images, 0.5), recolored.flip(1), recolored)
    below_head = ((y + 0.68) * 12).clamp(0, 1)
    images = images.lerp(recolored, below_head * _sample_mask(images, 0.3))
    below_waist = ((y - _sample_uniform(images, -0.15, 0.2)) * 12).clamp(0, 1)
    images = images.lerp(_shuffle_batch(images), below_waist * _sample_mask(images, 0.4))
    blend_weight = _sample_uniform(images, 0, 0.5) * _sample_mask(images, 0.15)
    return images.lerp(_shuffle_batch(images), blend_weight)


def _sample_uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device) * (high - low) + low


def _sample_normal(images: Tensor, std: float, channel_count: int = 1) -> Tensor:
    return torch.randn(len(images), channel_count, 1, 1, device=images.device) * std


def _sample_mask(images: Tensor, probability: float) -> Tensor:
    return _sample_uniform(images) < probability


def _get_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return y and x in [-1, 1], broadcastable to the images."""
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:])
    return y[:, None], x


def _shuffle_batch(images: Tensor) -> Tensor:
    return images[torch.rand(len(images), device=images.device).argsort()]


def _apply_random_affine(images: Tensor, strength: float) -> Tensor:
    """Zoom, shift, tilt and flip as detectors and cameras do, and sometimes keep only the upper body."""
    y, x = _get_coordinates(images)
    scale_x = _sample_normal(images, 0.15 * strength).sub(0.1 * strength).exp()
    scale_x = torch.where(_sample_mask(images, 0.5), -scale_x, scale_x)
    scale_y = _sample_normal(images, 0.06 * strength).sub(0.03 * strength).exp()
    is_truncated = _sample_mask(images, TRUNCATION_PROBABILITY)
    scale_y = torch.where(is_truncated, _sample_uniform(images, 0.42, 0.85), scale_y)
    shift_x = _sample_normal(images, 0.09)
    shift_y = torch.where(is_truncated, scale_y - 1, 0) + _sample_normal(images, 0.04)
    tilt = _sample_normal(images, 0.05 * strength)
    source_x = scale_x * x + 2 * tilt * y + shift_x
    source_y = scale_y * y - tilt / 2 * x + shift_y
    grid = torch.stack([source_x, source_y], -1)[:, 0]
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=True)


def _replace_background(images: Tensor, distractors: Tensor, probability: float) -> Tensor:
    """Outside a loose outline of a standing person, show the margins of another crop or a uniform color."""
    y, x = _get_coordinates(images)
    half_width = (0.3 + 2.2 * (y + 1)).clamp(max=0.72) * _sample_uniform(images, 0.85, 1.15)
    background_mask = ((x.abs() - half_width) * 8).clamp(0, 1) * _sample_mask(images, probability)
    uniform_color = (_sample_uniform(images, 0.1, 0.9) + _sample_normal(images, 0.12, 3)).clamp(0, 1)
    return images.lerp(torch.where(_sample_mask(images, 0.7), distractors, uniform_color), background_mask)


def _occlude_rectangle(images: Tensor, distractors: Tensor) -> Tensor:
    y, x = _get_coordinates(images)
    in_rows = (y - _sample_uniform(images, -0.8, 1)).abs() < _sample_uniform(images, 0.12, 0.5)
    in_columns = (x - _sample_uniform(images, -1, 1)).abs() < _sample_uniform(images, 0.25, 0.9)
    occluder = distractors.roll((images.shape[2] // 5, images.shape[3] // 3), (2, 3))
    return torch.where(in_rows & in_columns & _sample_mask(images, OCCLUSION_PROBABILITY), occluder, images)


def _apply_illumination_jitter(images: Tensor, strength: float) -> Tensor:
    gamma = _sample_normal(images, 0.25 * strength).exp()
    images = images.clamp(min=1e-4) ** gamma
    color_cast = _sample_normal(images, 0.05 * strength, 3) * (1 + 2 * _sample_mask(images, COLOR_CAST_PROBABILITY))
    images = images * (_sample_normal(images, 0.2 * strength) + color_cast).exp()
    images = images.lerp(images.mean((1, 2, 3), keepdim=True), _sample_normal(images, 0.15 * strength))
    saturation = _sample_normal(images, 0.3 * strength).exp() * ~_sample_mask(images, GRAY_PROBABILITY)
    luma = LUMA_WEIGHTS[0] * images[:, :1] + LUMA_WEIGHTS[1] * images[:, 1:2] + LUMA_WEIGHTS[2] * images[:, 2:]
    return (luma + (images - luma) * saturation).clamp(0, 1)


def _degrade_resolution(images: Tensor, probability: float) -> Tensor:
    """Downsample and add sensor noise, as for a distant person."""
    levels = (_sample_uniform(images) / probability * len(DEGRADED_HEIGHTS)).floor()
    result = images
    for level, height in enumerate(DEGRADED_HEIGHTS):
        downsampled = functional.interpolate(images, (height, height // 2), mode="area")
        downsampled = downsampled + torch.randn_like(downsampled) * _sample_uniform(images) ** 2 * 0.03
        upsampled = functional.interpolate(downsampled, images.shape[2:], mode="bilinear")
        result = torch.where(levels == level, upsampled, result)
    return result.clamp(0, 1)
