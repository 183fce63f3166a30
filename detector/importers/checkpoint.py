"""The structure that YOLOv7 and ultralytics checkpoints share: a pickled model with class names."""

from pathlib import Path

from detector.constants import PERSON_CLASS_NAMES
from runtime.checkpoints import PickledObject, read_checkpoint
from runtime.common.errors import UserError

COCO_CLASS_COUNT = 80


def read_pickled_model(path: Path) -> PickledObject:
    """Return the checkpoint's EMA model, which is the more accurate, or else its model of the last step."""
    checkpoint = read_checkpoint(path)
    model = (checkpoint.get("ema") or checkpoint.get("model")) if isinstance(checkpoint, dict) else checkpoint
    if not isinstance(model, PickledObject):
        raise UserError(f"{path} is neither a YOLOv7 nor an ultralytics checkpoint")
    return model


def find_person_class(model: PickledObject, path: Path) -> int:
    """Return the index of the person class. It is 0 for a single class, and for unnamed classes in COCO's number."""
    stored_names = model.state.get("names", [])
    if isinstance(stored_names, dict):
        stored_names = stored_names.values()
    names = [str(name).lower() for name in stored_names]
    for person_name in PERSON_CLASS_NAMES:
        if person_name in names:
            return names.index(person_name)
    is_unnamed_coco = len(names) in (0, COCO_CLASS_COUNT) and all(name.isdecimal() for name in names)
    if len(names) == 1 or is_unnamed_coco:
        return 0
    raise UserError(
        f"{path} has no class named {' or '.join(PERSON_CLASS_NAMES)}; its classes include {', '.join(names[:10])}"
    )
