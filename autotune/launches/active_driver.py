"""The driver that Triton compiles for and launches with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def active_driver() -> Any:
    import triton

    return triton.runtime.driver.active


@contextmanager
def driving_with(driver: Any) -> Iterator[None]:
    import triton

    before = triton.runtime.driver._active  # the public name would look for a GPU
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)
