"""Conversions between float32 and the 16-bit formats."""

from runtime.cpu.emitter import F16, F32, I16, I32, Value

_REBIAS = (127 - 15) << 23


def widen_bfloat(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).view(F32)


def widen_half(bits: Value, native: bool) -> Value:
    """`native` says that the processor converts; LLVM would otherwise call a library that is not linked."""
    if native:
        return bits.view(F16).convert("fpext", F32)
    word = bits.convert("zext", I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    finite = magnitude.compare("<", 0x400).choose((magnitude.to_float() * 2.0**-24).view(I32), normal)
    return (magnitude.compare("<", 0x7C00).choose(finite, normal | 0x7F800000) | (word >> 15) << 31).view(F32)


def narrow_half(values: Value, native: bool) -> Value:
    """Round to nearest, ties to even."""
    if native:
        return values.convert("fptrunc", F16).view(I16)
    word = values.view(I32)
    magnitude = word & 0x7FFFFFFF
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000  # the addition rounds at 2 ** -24
    normal = (magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13
    number = magnitude.compare("<", _REBIAS + (1 << 23)).choose(subnormal, normal.apply("smin", 0x7C00))
    return (magnitude.compare("<=", 0x7F800000).choose(number, 0x7E00) | (word >> 31) << 15).convert(
        "trunc", I16
    )
