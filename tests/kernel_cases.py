"""Our kernels against the references, on a device that is here."""

from autotune.check.expected import Expected
from autotune.check.memory import GuardedAllocations
from autotune.tasks import mxfp4

GEMM_CASES = [
    ((1, 1, 64), {}),
    ((19, 96, 512), {"WEIGHTS_LEFT": True, "LOAD_CACHE": ".cg"}),
    ((3, 70, 320), {"BLOCK_K": 128, "KSPLIT": 3, "WEIGHTS_LEFT": True}),
    ((83, 301, 832), {"BLOCK_M": 16, "BLOCK_K": 512, "KSPLIT": 2, "GROUP_SIZE_M": 4, "STORE_CACHE": ".wt"}),
]
DECODE_CASES = [
    ((1, 1), {"num_splits": 1}),
    ((2, 70), {"num_splits": 1, "KV_LEFT": True}),
    ((3, 50), {"num_splits": 6, "BLOCK_N": 16, "heads_per_wave": 4}),
]


def check(task, variant, shape, config, device, inputs):
    with GuardedAllocations() as guards:
        output = variant.bind(shape, device, config)(*inputs)
    assert guards.trespass() is None
    Expected((variant.reference or task.reference)(*inputs), variant.tolerance or task.tolerance).require(output)


def run_cases(task, cases, names, target, device):
    """Returns how many calls were checked."""
    count = 0
    for variant in map(task.variant, names):
        space = variant.space_for(target)
        for size, changes in cases:
            shape = task.shape(size)
            for dot in space.params.get("DOT", [None]):
                config = space.default_config(shape) | changes | {"DOT": dot}
                for make in (task.make_inputs, *task.check_inputs):
                    inputs = list(make(shape, device, count))
                    if task is mxfp4.task:
                        inputs[1] = None  # B's bf16 original must never be read
                    check(task, variant, shape, config, device, inputs)
                    count += 1
    return count
