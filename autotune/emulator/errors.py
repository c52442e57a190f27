"""How an emulated launch fails."""


class Fault(Exception):
    """The kernel did what it must not, such as touching memory outside its tensors."""


class Unsupported(Exception):
    """The emulator lacks an instruction, a modifier or a mode. Nothing is ever skipped."""
