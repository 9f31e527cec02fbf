#include "backend/cpu/simd/rounded.h"

#if defined(__x86_64__)
#include "backend/cpu/simd/rounded_256.h"

#define ROUTINE multiply_rounded_avx2
#define HAS_VNNI 0
#include "backend/cpu/simd/rounded_body.h"
#endif
