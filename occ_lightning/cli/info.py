"""`occ info`: package versions and kernel availability."""

import json
import platform
from importlib.metadata import version

from occ_lightning import __version__
from occ_lightning.cli.parser import Parser


def run(name: str, description: str, arguments: list[str]) -> None:
    parser = Parser(prog=f"occ {name}", description=description, epilog="example: occ info --json")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)

    import torch  # Imported after parsing, so that `--help` does not load torch.

    from occ_lightning.ops import native
    from occ_lightning.ops.linear import triton

    kernels = native.get_kernel_info()
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(gpu_count)]
    unsupported_reasons = {
        str(gpu): native.get_unsupported_reason(gpu) for gpu in gpus or [torch.device("cuda")]
    }
    kernels["cuda_paths"] = {
        device: {"path": "reference" if reason else "kernel", "cause": reason or None}
        for device, reason in unsupported_reasons.items()
    }
    kernels["output_layer_paths"] = {
        device: triton.get_output_layer_path(torch.device(device))._asdict()
        for device in unsupported_reasons
    }
    versions = {
        "occ_lightning": __version__,
        "torch": version("torch"),
        "lightning": version("lightning"),
        "python": platform.python_version(),
    }
    if options.json:
        print(json.dumps({**kernels, "versions": versions}))
        return
    print(", ".join(f"{package} {number}" for package, number in versions.items()))
    print("CPU kernel in use:", kernels["cpu_kernel"] or "none, so the PyTorch reference runs")
    print("CPU kernels built:", ", ".join(kernels["cpu_kernels_built"]) or "none")
    print("CUDA kernel built:", "yes" if kernels["cuda_kernel_built"] else "no")
    print("CUDA available:   ", "yes" if kernels["cuda_available"] else "no")
    for device, reason in unsupported_reasons.items():
        print(
            f"Path for {device}:",
            f"the PyTorch reference; {reason}" if reason else "the CUDA kernel",
        )
        path, cause = kernels["output_layer_paths"][device].values()
        if not reason:
            print(f"Output layer on {device}:", f"{path}; {cause}" if cause else path)
