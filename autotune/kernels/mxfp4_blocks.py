"""MXFP4 inside a Triton kernel: quantising a tile, and widening one where the GPU has no FP4 instruction."""

import triton
import triton.language as tl


@triton.jit
def _scale_blocks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bf16 tile as blocks of 32, divided by their scales, and the scale bytes."""
    bits = x.to(tl.int16, bitcast=True).to(tl.int32) << 16
    bits = tl.reshape(bits, (x.shape[0], x.shape[1] // 32, 32))
    # Adding a quarter of the mantissa range moves the step to the next scale from 2 down to 1.75.
    scale = tl.maximum(((tl.max(bits & 0x7FFFFFFF, axis=2) + 0x200000) >> 23) - 2, 0)
    inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    return bits.to(tl.float32, bitcast=True) * inverse[:, :, None], scale


@triton.jit
def quantise_tile(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Packed E2M1 codes and E8M0 scales for a bf16 tile."""
    scaled, scale = _scale_blocks(x)
    magnitude = tl.abs(scaled)
    position = tl.minimum(tl.minimum(magnitude * 2, magnitude + 2), tl.minimum(magnitude * 0.5 + 4, 7.0))
    # Adding 2^23 rounds to the nearest even integer and leaves it in the low bits.
    codes = (position + 8388608.0).to(tl.int32, bitcast=True) & 7
    codes |= (scaled.to(tl.int32, bitcast=True) >> 28) & 8
    even, odd = tl.split(tl.reshape(codes, (x.shape[0], x.shape[1] // 2, 2)))
    return (even | (odd << 4)).to(tl.uint8), scale.to(tl.uint8)


@triton.jit
def scale_factor(scale: tl.tensor) -> tl.tensor:
    """E8M0 bytes as float32. Byte 0 is the subnormal 2^-127."""
    return tl.maximum(scale.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)


@triton.jit
def quantise_to_planes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The values that quantising leaves, in bf16. Plane j holds columns j, j + 4, and so on."""
    scaled, scale = _scale_blocks(x)
    scaled = tl.minimum(tl.maximum(scaled, -6.0), 6.0)
    # Adding and taking away a number whose last bit is worth one E2M1 step rounds to the nearest even step.
    exponent = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
    rounder = (exponent + 0x0B400000).to(tl.float32, bitcast=True)
    values = (((scaled + rounder) - rounder) * scale_factor(scale)[:, :, None]).to(tl.bfloat16)
    even, odd = tl.split(tl.reshape(values, (x.shape[0], x.shape[1] // 4, 2, 2)))
    plane0, plane2 = tl.split(even)
    plane1, plane3 = tl.split(odd)
    return plane0, plane1, plane2, plane3


# One multiply copies a code to a bf16's sign and to its lowest exponent bits, which gives the value times 2^-126.
_WIDEN_PTX = tl.constexpr("""{
.reg .b32 high, bias, zero, a, b, c, d;
mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000; shr.b32 high, $4, 8;
and.b32 a, $4, 0x000F000F; and.b32 b, $4, 0x00F000F0; and.b32 c, high, 0x000F000F; and.b32 d, high, 0x00F000F0;
mul.lo.u32 a, a, 0x1040; mul.lo.u32 b, b, 0x104; mul.lo.u32 c, c, 0x1040; mul.lo.u32 d, d, 0x104;
and.b32 a, a, 0x81C081C0; and.b32 b, b, 0x81C081C0; and.b32 c, c, 0x81C081C0; and.b32 d, d, 0x81C081C0;
fma.rn.bf16x2 a, a, bias, zero; fma.rn.bf16x2 b, b, bias, zero;
fma.rn.bf16x2 c, c, bias, zero; fma.rn.bf16x2 d, d, bias, zero;
fma.rn.bf16x2 a, a, $5, zero; fma.rn.bf16x2 b, b, $5, zero;
fma.rn.bf16x2 c, c, $5, zero; fma.rn.bf16x2 d, d, $5, zero;
mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d;
}""")


@triton.jit
def widen_to_planes(quads: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """16-bit words of four codes as four scaled bf16 planes, two values an instruction. NVIDIA only."""
    factor = scale_factor(scale).to(tl.bfloat16)
    factor = tl.reshape(tl.broadcast_to(factor[:, :, None], (scale.shape[0], scale.shape[1], 8)), quads.shape)
    # The dtypes stand in the call: from Triton 3.8, those in a variable arrive wrapped as constexprs.
    return tl.inline_asm_elementwise(
        _WIDEN_PTX, "=r,=r,=r,=r,r,r", [quads, factor], (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True, pack=2,
    )  # fmt: skip
