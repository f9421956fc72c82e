"""Runs exported files in a process that cannot import this package, Lightning or timm.

For each argument PATH, reads the inputs from PATH.in.npz and writes the outputs to PATH.out.npz.
"""

import json
import sys

import numpy as np


def run_exported_file(path, inputs):
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
        return *session.run(["classes", "probabilities"], inputs), class_names
    import torch

    module = torch.export.load(path, extra_files=(metadata := {"class_names": ""})).module()
    tensors = {name: torch.from_numpy(inputs[name]) for name in sorted(inputs)}
    outputs = module(tensors if len(tensors) > 1 else tensors.popitem()[1])
    return outputs["classes"], outputs["probabilities"], json.loads(metadata["class_names"])


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["occ_lightning", "lightning", "timm"]))
    for path in sys.argv[1:]:
        classes, probabilities, class_names = run_exported_file(
            path, dict(np.load(f"{path}.in.npz"))
        )
        np.savez(
            f"{path}.out.npz", classes=classes, probabilities=probabilities, class_names=class_names
        )
