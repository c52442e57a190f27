"""Run as a script, with AUTOTUNE_AITER set: drives aiter's real code for gfx950, and prints what happened as JSON."""

import json
import sys

import torch
from gfx950.aiter_ops import mount
from gfx950.aiter_source import function_from_source, with_signature_of

from autotune.core.devices import MI355X
from autotune.launches.standin.machine import StandInGpu
from autotune.spaces.aiter_files import aiter_folder
from autotune.tasks.mxfp4 import task

META = torch.device("meta")
driver = StandInGpu(MI355X)
mount(aiter_folder().parent)


def trace(variant, size, config):
    shape = task.shape(size)
    return driver.record(task.variant(variant).bind(shape, META, config), task.make_inputs(shape, META, 0))


def gemm_constants(variant, size, config):
    """What reaches the compiler."""
    launches = trace(variant, size, config).compiled
    (gemm,) = [launch for launch in launches if "NUM_KSPLIT" in launch.values and "GROUP_SIZE_M" in launch.values]
    return {name: gemm.values[name] for name in config} | {"grid": gemm.grid[0], "launches": len(launches)}


def split_counts(cases):
    from aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import get_splitk

    return [get_splitk(k // 2, block_k, splits)[2] for k, block_k, splits in cases]


def own_configs(function, shapes, folder=None, shuffled=True):
    """aiter's own lookup, in its own files or in those of `folder`."""
    import importlib

    if folder:
        importlib.import_module("aiter.ops.triton.utils.gemm_config_utils").AITER_TRITON_CONFIGS_PATH = folder
    lookup = importlib.import_module(f"aiter.ops.triton._triton_kernels.gemm.basic.{function}")._get_config
    return [lookup(m, n, k // 2, shuffled)[0] for m, n, k in shapes]


def device_only_call(name, size, config):
    """The arguments that `aiter_a4w4` gives this op, under the names in aiter's source. The emulator can't run it."""
    import aiter

    given = {}
    op = function_from_source(aiter_folder() / "ops/gemm_op_a4w4.py", name)
    setattr(aiter, name, with_signature_of(op, lambda arguments: given.update(vars(arguments))))
    trace("aiter_a4w4", size, config)
    return {key: [str(x.dtype), *x.shape] if isinstance(x, torch.Tensor) else x for key, x in given.items()}


if __name__ == "__main__":
    print(json.dumps([globals()[name](*args) for name, *args in json.loads(sys.argv[1])], default=str))
