// Every instruction that the kernels spell in PTX.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace samebits::linattn {

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, __half>;

// A warp's 16 x 16 matrix. With g = lane / 4 and c = lane % 4, value `4 m + 2 h + e` of a thread
// is at row `8 h + g` and column `8 m + 2 c + e`.
struct Block {
  float x[8];
};

// The same in a 16-bit type, two values a register.
struct Fragment {
  uint32_t x[4];
};

// A warpgroup's 64 x 64 matrix: each warp has 16 rows, in four blocks.
struct Matrix {
  Block block[4];
};

struct Operand {
  Fragment block[4];
};

template <typename Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hidden from the optimiser, which would hoist every address that follows from it, and then spill.
__device__ __forceinline__ uint32_t thread() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

// Arithmetic.

template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// One predicated instruction, where the compiler would multiply and then select.
__device__ __forceinline__ void multiply_if(bool condition, float& x, float factor) {
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p mul.rn.f32 %0, %0, %1;}"
      : "+f"(x)
      : "f"(factor), "r"(int{condition}));
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Copies.

// Starts a copy of 16 bytes, or of zeros.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool present) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          shared_address(target)),
      "l"(source), "r"(int{present})
      : "memory");
}

// The same of 8 bytes.
__device__ __forceinline__ void copy_half_async(void* target, const void* source, bool present) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p;}" ::"r"(
          shared_address(target)),
      "l"(source), "r"(int{present})
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

#define SAMEBITS_LDMATRIX(suffix)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3])                  \
               : "r"(shared_address(row))                                                \
               : "memory")
#define SAMEBITS_STMATRIX(suffix)                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                          \
               ".shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(f.x[0]),               \
               "r"(f.x[1]), "r"(f.x[2]), "r"(f.x[3]), "r"(shared_address(row)) \
               : "memory")

// Four 8 x 8 matrices, of which each lane points to one row.
template <bool kTransposed>
__device__ __forceinline__ Fragment load_matrices(const void* row) {
  Fragment f;
  if constexpr (kTransposed)
    SAMEBITS_LDMATRIX(".trans");
  else
    SAMEBITS_LDMATRIX("");
  return f;
}

template <bool kTransposed>
__device__ __forceinline__ void store_matrices(void* row, const Fragment& f) {
  if constexpr (kTransposed)
    SAMEBITS_STMATRIX(".trans");
  else
    SAMEBITS_STMATRIX("");
}

// Barriers.

__device__ __forceinline__ void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / 128 + 1) : "memory");
}

// For a block's first two warpgroups.
__device__ __forceinline__ void sync_two_warpgroups() {
  asm volatile("bar.sync 5, 256;" ::: "memory");
}

// Lets wgmma see what this thread wrote to shared memory. A barrier has to follow.
__device__ __forceinline__ void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void expect(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // This phase also waits for that many bytes of `copy_bulk`.
  __device__ __forceinline__ void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void copy_bulk(void* target, const void* source, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(target)),
        "l"(source), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // For the end of the latest phase of this parity. Parity 1 passes on a new barrier.
  __device__ __forceinline__ void wait(int parity) {
    uint32_t done;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p;}"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (!done);
  }
};

template <int kFrom, int kTo>
__device__ __forceinline__ void change_registers() {
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
}

// Tensor cores.

#define SAMEBITS_MMA(type)                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
               ".f32 "                                                  \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b0), "r"(b1))

// Adds a 16 x 8 product to half of a Block.
template <typename T>
__device__ __forceinline__ void mma(float* sum, const Fragment& a, uint32_t b0, uint32_t b1) {
  if constexpr (kIsHalf<T>)
    SAMEBITS_MMA("f16");
  else
    SAMEBITS_MMA("bf16");
}

#define SAMEBITS_BLOCK(b)                                                             \
  "+f"(b.x[0]), "+f"(b.x[1]), "+f"(b.x[2]), "+f"(b.x[3]), "+f"(b.x[4]), "+f"(b.x[5]), \
      "+f"(b.x[6]), "+f"(b.x[7])
#define SAMEBITS_WGMMA(type, operands, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                    \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, " operands ";"                  \
               : SAMEBITS_BLOCK(sum.block[0]), SAMEBITS_BLOCK(sum.block[1]),                  \
                 SAMEBITS_BLOCK(sum.block[2]), SAMEBITS_BLOCK(sum.block[3])                   \
               : __VA_ARGS__                                                                  \
               : "memory")
#define SAMEBITS_TYPED_WGMMA(...)       \
  if constexpr (kIsHalf<T>)             \
    SAMEBITS_WGMMA("f16", __VA_ARGS__); \
  else                                  \
    SAMEBITS_WGMMA("bf16", __VA_ARGS__)
#define SAMEBITS_SET_OR_ADD(factors, flags, ...)                    \
  if (add) {                                                        \
    SAMEBITS_TYPED_WGMMA(factors ", 1, 1, 1, " flags, __VA_ARGS__); \
  } else {                                                          \
    SAMEBITS_TYPED_WGMMA(factors ", 0, 1, 1, " flags, __VA_ARGS__); \
  }

// Starts a 64 x 64 product over 16 terms, which is added to `sum` or replaces it. `a` and `b` are
// descriptors, or registers.
template <typename T, bool kTransposeB>
__device__ __forceinline__ void wgmma(Matrix& sum, bool add, const Fragment& a, uint64_t b) {
  SAMEBITS_SET_OR_ADD("{%32,%33,%34,%35}, %36", "%37", "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]),
                      "r"(a.x[3]), "l"(b), "n"(int{kTransposeB}));
}

template <typename T, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma(Matrix& sum, bool add, uint64_t a, uint64_t b) {
  SAMEBITS_SET_OR_ADD("%32, %33", "%34, %35", "l"(a), "l"(b), "n"(int{kTransposeA}),
                      "n"(int{kTransposeB}));
}

// Keeps the compiler from moving arithmetic on these registers past this point.
__device__ __forceinline__ void pin(Matrix& matrix) {
#pragma unroll
  for (int b = 0; b < 4; ++b) asm volatile("" : SAMEBITS_BLOCK(matrix.block[b])::"memory");
}

__device__ __forceinline__ void pin(Operand& operand) {
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Fragment& f = operand.block[b];
    asm volatile("" : "+r"(f.x[0]), "+r"(f.x[1]), "+r"(f.x[2]), "+r"(f.x[3])::"memory");
  }
}

// Comes before a run of wgmma, and names the registers that they use.
template <typename... Registers>
__device__ __forceinline__ void begin_products(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending = 0, typename... Sums>
__device__ __forceinline__ void wait_for_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(sums), ...);
}

}  // namespace samebits::linattn
