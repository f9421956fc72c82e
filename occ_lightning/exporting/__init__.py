"""Export of a trained model to one ONNX or .pt2 file that runs without this package."""

from occ_lightning.exporting.export import export

__all__ = ["export"]
