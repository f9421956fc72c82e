"""The entry point: validates a call, and routes it to a matmul or to the row-wise back ends."""

from torch import Tensor

from occ_lightning.codes import Codebook
from occ_lightning.ops import checks, native, reference, rowwise, sharded, wide_codes
from occ_lightning.ops.options import Options, Results


def evaluate(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    codebook: Codebook | None,
    options: Options,
) -> Results:
    """Compute the loss, classes and totals that `options` request. Shapes follow cross_entropy."""
    checks.check_options(options)
    class_count = checks.count_classes(input, codebook)
    if options.loss is not None or options.totals:
        checks.check_target(input, target, class_count, options)
    if weight is not None and target is not None:
        checks.check_weight(weight, target, class_count, options)
    if (
        codebook is not None
        and not native.uses_cpu_kernel(input)
        and wide_codes.should_use_matmul(codebook, options)
    ):
        if rowwise.select_backend(input, target, weight) is not reference:
            return wide_codes.evaluate(input, target, weight, codebook, options)
        if sharded.is_sharded(input):  # the gathered tensors can use the matmul
            results = evaluate(*sharded.gather_tensors(input, target, weight), codebook, options)
            return sharded.replicate_results(results, input)
    return rowwise.evaluate(input, target, weight, codebook, options)
