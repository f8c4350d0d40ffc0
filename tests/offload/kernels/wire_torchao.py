"""Compares hccl's MXFP8 and NVFP4 with torchao's, bit for bit, on each instruction set.

    cmake --build build --target wire_encode
    python tests/offload/kernels/wire_torchao.py build/tests/wire_encode

With `--golden` in place of the program, it prints wire_golden.h from torchao's results.
"""

import subprocess
import sys

import torch
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize


def by_column(codes: Tensor) -> Tensor:
    return codes.reshape(-1, 4, 16).transpose(1, 2).reshape(-1, 64)


def mxfp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's bytes in hccl's layout, and the values that they stand for."""
    scales, codes = to_mx(groups, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    encoded = torch.cat([by_column(codes.view(torch.uint8)), scales.view(torch.uint8)], dim=1)
    return encoded, codes.float() * scales.float().repeat_interleave(32, dim=1)


def nvfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with each group as a tensor whose scale is a power of two."""
    mantissa, exponent = torch.frexp(groups.abs().amax(dim=1, keepdim=True) / 6)
    exponent = exponent - 8 + (mantissa >= 31 / 32)
    power = torch.ldexp(torch.ones_like(mantissa), exponent)
    scales, packed = nvfp4_quantize(groups, 16, power)
    assert ((scales.float().amax(dim=1) // 128) == 1).all()
    codes = unpack_uint4(packed)
    nibbles = by_column(codes)
    parts = [nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales.view(torch.uint8), exponent + 137]
    values = f4_unpacked_to_f32(codes) * scales.float().repeat_interleave(16, dim=1) * power
    return torch.cat([part.to(torch.uint8) for part in parts], dim=1), values


def samples(groups: int) -> Tensor:
    """Gaussian and heavy-tailed groups, of sizes at which torchao's own arithmetic stays in range.

    Those with few bits have many ties.
    """
    torch.manual_seed(0)
    gaussian = torch.randn(groups, 64)
    by_block = torch.exp2(-20 * torch.rand(groups, 4)).repeat_interleave(16, dim=1)
    kinds = [
        gaussian,
        gaussian / torch.randn(groups, 64).abs().clamp(min=1e-6) ** 2,
        (gaussian * by_block).bfloat16().float(),
        torch.randint(-48, 49, (groups, 64)).float(),
    ]
    return torch.cat(kinds) * torch.exp2(torch.randint(-75, 76, (4 * groups, 1)).float())


def compare(program: str) -> bool:
    groups = samples(1 << 15)
    same = True
    for quantize in (mxfp8, nvfp4):
        encoded, values = quantize(groups)
        output = subprocess.check_output(
            [program, quantize.__name__], input=groups.numpy().tobytes()
        )
        runs = torch.frombuffer(bytearray(output), dtype=torch.uint8)
        for run in runs.split(encoded.nbytes + values.nbytes):
            ours = run[: encoded.nbytes].view_as(encoded)
            decoded = run[encoded.nbytes :].view(torch.int32).view_as(values)
            wrong = (ours != encoded).any(dim=1) | (decoded != values.view(torch.int32)).any(dim=1)
            print(f"{quantize.__name__}: {int(wrong.sum())} of {len(groups)} groups differ")
            same = same and not wrong.any()
    return same


def print_golden() -> None:
    groups = samples(1)
    print("// What torchao makes of some float32s. `wire_torchao.py --golden` prints this file.")
    print("#pragma once\n\n#include <array>\n#include <cstdint>\n")
    print("namespace hccl::kernel_test {\n")
    for name, bits, array in (
        ("Values", 32, groups.view(torch.uint32)),
        ("Mxfp8", 8, mxfp8(groups)[0]),
        ("Nvfp4", 8, nvfp4(groups)[0]),
    ):
        words = ", ".join(f"0x{word:0{bits // 4}x}" for word in array.flatten().tolist())
        print(f"inline constexpr std::array<uint{bits}_t, {array.numel()}> kGolden{name} = {{")
        print(f"{words}}};\n")
    print("}  // namespace hccl::kernel_test")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--golden":
        print_golden()
    elif not compare(sys.argv[1]):
        sys.exit(1)
