"""An emulator that executes gfx950 machine code on the CPU, to show that kernels are right without an MI355X.

A wave is 64 numpy lanes, and instructions bear their names in AMD's CDNA4 ISA manual. Only what they compute is
modelled: not time, `s_waitcnt`, hazards or caches. So nothing here shows that a kernel is fast, or free of races.

`driver.emulating` is the way in. `machine` runs a launch, and `decode` lists the modules that hold the instructions.
"""
