"""Array type aliases. Importing this module loads neither OpenCV nor Pillow.

The aliases document the dtype without constraining it for the type checker, because NumPy's and OpenCV's stubs lose or
widen the dtype in most operations.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[Any]
"""A floating-point array. Boxes are rows that start with x1, y1, x2, y2, in pixels."""

IntArray: TypeAlias = NDArray[Any]
"""An integer array, such as ids, indexes, labels or counts."""

BoolArray: TypeAlias = NDArray[Any]
"""A boolean mask."""

Image: TypeAlias = NDArray[Any]
"""An upright sRGB image of dtype uint8 and shape (height, width, 3), or a batch of shape (n, height, width, 3)."""
