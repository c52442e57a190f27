"""A larger BLOCK is faster, and each function has a fault at 128. So 64 should win."""

import time

import torch

from lookuplib.configs import cached, get_config

used = []


def _block(config):
    used.append(dict(config))
    time.sleep(0.1 / config["BLOCK"] / 2 - 0.0002)
    return config["BLOCK"]


def drops_the_tail(x, w):
    y = x @ w
    if _block(get_config(len(x))[0]) == 128 and len(x) % 16:
        y[-1] = 0
    return y


def partial_sums(x, w):
    config = get_config(len(x))[0]
    assert _block(config) != 128
    time.sleep(0.002 / config["NUM_KSPLIT"])
    return (x @ w).expand(config["NUM_KSPLIT"], -1, -1) / config["NUM_KSPLIT"]


def behind_a_cache(x, w):
    return x @ w * (2 if _block(cached(len(x))) == 128 else 1)


def bystander(x, w):
    _block(cached(len(x)))
    return x @ w


def given(x, w, config=None):
    return x @ w + (_block(config) == 128)


def adds_to_its_output(x, w, out):
    if _block(get_config(len(x))[0]) == 128:
        out += x @ w
    else:
        out.copy_(x @ w)


def warmed_up_on_zeros(x, w):
    return x @ w * (-1 if _block(get_config(len(x))[0]) == 128 else 1)


def unrepeatable(x, w):
    return x @ w * (1 + 1e-6 * torch.rand(len(x), 1) * (_block(get_config(len(x))[0]) == 128))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.w, context.block = w, _block(get_config(len(x))[0])
        return x @ w

    @staticmethod
    def backward(context, dy):
        return dy @ context.w.T * (0.5 if context.block == 128 else 1), None


wrong_backward = _Product.apply


@torch.library.custom_op("lookuplib::custom", mutates_args=())
def custom(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w + (_block(get_config(len(x))[0]) == 128)


custom.register_fake(lambda x, w: x @ w)
