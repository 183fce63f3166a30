"""Constants that inference, training and the importers share."""

from runtime.model_card import Shape

DYNAMIC_INPUT_SHAPE: Shape = (None, 3, None, None)
PADDING_COLOR = (114, 114, 114)  # RGB; the same in training and inference
PERSON_CLASS_NAMES = ("person", "people", "pedestrian", "human")
