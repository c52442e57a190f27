"""A stand-in GPU, on which a call runs with no device and no data: to compile its kernels, or to see its launches."""
