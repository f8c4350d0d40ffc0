// The instruction sets that kernels are compiled for. This must precede Highway's headers.
#pragma once

// Further targets would add compile time and no speed. The bit after HWY_NEON is NEON without AES,
// which Highway 1.0.3 has no name for.
#define HWY_DISABLED_TARGETS (~(HWY_SCALAR | HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_NEON << 1))
#define HWY_BROKEN_EMU128 1  // Makes HWY_SCALAR the baseline with every compiler.
