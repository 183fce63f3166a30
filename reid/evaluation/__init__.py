"""CMC, mAP, re-ranking and threshold calibration for embedders."""
