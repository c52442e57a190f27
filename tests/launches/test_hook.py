"""The one hook on Triton's launches, and what is read from a kernel."""

import copy

import pytest
import torch
from triton_support import block_for, write_module  # noqa: F401

from autotune.launches import hook
from autotune.launches.kernel import Kernel

TRITONS = 'triton.autotune(sizes(16, 32, 64), ["n"], do_bench=bench)'


class Noting(hook.Listener):
    hears_autotuners = hears_plain_kernels = True

    def __init__(self, heard, name):
        self.heard, self.name = heard, name

    def wrap(self, kernel, run):
        def noted(*args, **kwargs):
            self.heard.append((self.name, kernel.launched))
            return run(*args, **kwargs)

        return noted


def test_listeners_hear_of_old_and_new_kernels_and_leave_nothing_behind(write_module):  # noqa: F811
    old, heard = write_module("(lambda fn: fn)"), []
    with hook.listening(Noting(heard, "first")), hook.listening(Noting(heard, "second")):
        new = write_module("(lambda fn: fn)", "other")
        for module in (old, new):
            assert module.launch(torch.ones(8), B=16).sum() == 16
    old.launch(torch.ones(8), B=16)
    assert [(name, id(k)) for name, k in heard] == [(n, id(m.kernel)) for m in (old, new) for n in ("second", "first")]
    assert "run" not in vars(old.kernel) | vars(new.kernel)


def test_a_copy_of_a_kernel_launches_itself_and_not_its_original(write_module):  # noqa: F811
    module, heard = write_module(TRITONS), []
    with hook.listening(Noting(heard, "only")):
        twin = copy.copy(module.kernel)
        twin.configs = twin.configs[2:]
        assert block_for(module, 100, twin) == 64
    assert heard[0][1] is twin


@pytest.mark.parametrize(
    ("before", "body", "expected"),
    [
        ("", "# staged in shmem, as nvshmem would with scope='sys'", False),
        ("", '"""No multimem.ld here."""; shmem_tile = at', False),
        ("@triton.jit\ndef to_shmem(x):\n    return x", "at = to_shmem(at)", False),
        ("", 'tl.atomic_add(dst, 0, scope="gpu")', False),
        ("", 'tl.atomic_add(dst, 0, scope="sys")', True),
        ('@triton.jit\ndef signal(p):\n    tl.atomic_add(p, 1, scope="sys")', "signal(dst)", True),
        ("", 'tl.inline_asm_elementwise("multimem.ld_reduce $0, [$1];", "=r,l", [at], tl.int32, False, 1)', True),
        ('import types\nput = types.ModuleType("nvshmem.device")', "put.block(dst)", True),
    ],
)
def test_a_collective_is_known_by_what_it_does(write_module, before, body, expected):  # noqa: F811
    assert Kernel.of(write_module(TRITONS, before=before, body=body).kernel).is_collective is expected
