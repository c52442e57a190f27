"""What only tests and benchmarks need of the emulator: cases of the built-in variants, and a compiler for HIP."""
