// The wgmma instruction m64nNk16, for every N from 8 to 256. Kernels call it through wgmma.cuh.
//
// Inline PTX must name each of the N / 2 accumulator registers twice, in the text and as an
// operand, and numbers its inputs after them. The preprocessor writes both lists.
#pragma once

#include "samebits/sm90/mma.cuh"

namespace samebits::sm90 {

// WGMMA_N<n> walks over n / 2 numbers, four at a time. It gives each four to F, except the last,
// which go to L with all the numbers that follow.
#define WGMMA_N8(F, L, ...) L(__VA_ARGS__)
#define WGMMA_N16(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N8(F, L, __VA_ARGS__)
#define WGMMA_N24(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N16(F, L, __VA_ARGS__)
#define WGMMA_N32(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N24(F, L, __VA_ARGS__)
#define WGMMA_N40(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N32(F, L, __VA_ARGS__)
#define WGMMA_N48(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N40(F, L, __VA_ARGS__)
#define WGMMA_N56(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N48(F, L, __VA_ARGS__)
#define WGMMA_N64(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N56(F, L, __VA_ARGS__)
#define WGMMA_N72(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N64(F, L, __VA_ARGS__)
#define WGMMA_N80(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N72(F, L, __VA_ARGS__)
#define WGMMA_N88(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N80(F, L, __VA_ARGS__)
#define WGMMA_N96(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N88(F, L, __VA_ARGS__)
#define WGMMA_N104(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N96(F, L, __VA_ARGS__)
#define WGMMA_N112(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N104(F, L, __VA_ARGS__)
#define WGMMA_N120(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N112(F, L, __VA_ARGS__)
#define WGMMA_N128(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N120(F, L, __VA_ARGS__)
#define WGMMA_N136(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N128(F, L, __VA_ARGS__)
#define WGMMA_N144(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N136(F, L, __VA_ARGS__)
#define WGMMA_N152(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N144(F, L, __VA_ARGS__)
#define WGMMA_N160(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N152(F, L, __VA_ARGS__)
#define WGMMA_N168(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N160(F, L, __VA_ARGS__)
#define WGMMA_N176(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N168(F, L, __VA_ARGS__)
#define WGMMA_N184(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N176(F, L, __VA_ARGS__)
#define WGMMA_N192(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N184(F, L, __VA_ARGS__)
#define WGMMA_N200(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N192(F, L, __VA_ARGS__)
#define WGMMA_N208(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N200(F, L, __VA_ARGS__)
#define WGMMA_N216(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N208(F, L, __VA_ARGS__)
#define WGMMA_N224(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N216(F, L, __VA_ARGS__)
#define WGMMA_N232(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N224(F, L, __VA_ARGS__)
#define WGMMA_N240(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N232(F, L, __VA_ARGS__)
#define WGMMA_N248(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N240(F, L, __VA_ARGS__)
#define WGMMA_N256(F, L, a, b, c, d, ...) F(a, b, c, d) WGMMA_N248(F, L, __VA_ARGS__)

#define WGMMA_WALK(n, F, L)                                                                       \
  WGMMA_N##n(F, L, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,  \
             22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42,  \
             43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63,  \
             64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 84,  \
             85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, \
             105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118, 119, 120, 121, \
             122, 123, 124, 125, 126, 127, 128, 129, 130, 131, 132, 133, 134)

#define WGMMA_OPERANDS(a, b, c, d) WGMMA_LAST_OPERANDS(a, b, c, d, ),
#define WGMMA_LAST_OPERANDS(a, b, c, d, ...) "+f"(acc[a]), "+f"(acc[b]), "+f"(acc[c]), "+f"(acc[d])

// After the accumulators come A, B, scale-d, the two signs and the transposes.
#define WGMMA_TEXT(a, b, c, d) "%" #a ",%" #b ",%" #c ",%" #d ","
#define WGMMA_LAST_TEXT_SS(a, b, c, d, A, B, scale, transA, transB, ...)                           \
  "%" #a ",%" #b ",%" #c ",%" #d "}, %" #A ", %" #B ", %" #scale ", 1, 1, %" #transA ", %" #transB \
  ";"
#define WGMMA_LAST_TEXT_RS(a, b, c, d, A0, A1, A2, A3, B, scale, transB, ...)                  \
  "%" #a ",%" #b ",%" #c ",%" #d "}, {%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", %" #scale \
  ", 1, 1, %" #transB ";"

#define WGMMA_ASM(n, type, LAST_TEXT, ...)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" WGMMA_WALK(n, WGMMA_TEXT, LAST_TEXT)                       \
               : WGMMA_WALK(n, WGMMA_OPERANDS, WGMMA_LAST_OPERANDS)            \
               : __VA_ARGS__                                                   \
               : "memory")
#define WGMMA_TYPED_ASM(n, ...)                                                 \
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>); \
  if constexpr (std::is_same_v<T, __half>) {                                    \
    WGMMA_ASM(n, "f16", __VA_ARGS__);                                           \
  } else {                                                                      \
    WGMMA_ASM(n, "bf16", __VA_ARGS__);                                          \
  }

// A is in shared memory (ss) or in registers (rs). The accumulator's size chooses N.
#define WGMMA_SHAPE(n)                                                                           \
  template <typename T, int kScaleD, int kTransA, int kTransB>                                   \
  __device__ __forceinline__ void wgmma_ss(float (&acc)[n / 2], uint64_t a, uint64_t b) {        \
    WGMMA_TYPED_ASM(n, WGMMA_LAST_TEXT_SS, "l"(a), "l"(b), "n"(kScaleD), "n"(kTransA),           \
                    "n"(kTransB))                                                                \
  }                                                                                              \
  template <typename T, int kScaleD, int kTransB>                                                \
  __device__ __forceinline__ void wgmma_rs(float (&acc)[n / 2], const Fragment& a, uint64_t b) { \
    WGMMA_TYPED_ASM(n, WGMMA_LAST_TEXT_RS, "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]),   \
                    "l"(b), "n"(kScaleD), "n"(kTransB))                                          \
  }

// clang-format off
WGMMA_SHAPE(8) WGMMA_SHAPE(16) WGMMA_SHAPE(24) WGMMA_SHAPE(32)
WGMMA_SHAPE(40) WGMMA_SHAPE(48) WGMMA_SHAPE(56) WGMMA_SHAPE(64)
WGMMA_SHAPE(72) WGMMA_SHAPE(80) WGMMA_SHAPE(88) WGMMA_SHAPE(96)
WGMMA_SHAPE(104) WGMMA_SHAPE(112) WGMMA_SHAPE(120) WGMMA_SHAPE(128)
WGMMA_SHAPE(136) WGMMA_SHAPE(144) WGMMA_SHAPE(152) WGMMA_SHAPE(160)
WGMMA_SHAPE(168) WGMMA_SHAPE(176) WGMMA_SHAPE(184) WGMMA_SHAPE(192)
WGMMA_SHAPE(200) WGMMA_SHAPE(208) WGMMA_SHAPE(216) WGMMA_SHAPE(224)
WGMMA_SHAPE(232) WGMMA_SHAPE(240) WGMMA_SHAPE(248) WGMMA_SHAPE(256)
// clang-format on

}  // namespace samebits::sm90
