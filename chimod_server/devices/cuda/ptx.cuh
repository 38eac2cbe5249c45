// The instructions that CUDA C++ reaches only through assembly. They need sm_80 or later.
#pragma once

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPGROUPS 1  // Hopper's tensor cores reach their full rate only when four warps multiply as one
#endif

DEV u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory.
DEV void* shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return bytes;
}

// Start to copy 16 bytes from global to shared memory.
DEV void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}

// The copies that this thread has started since the last call become a group.
DEV void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but the newest group. Other threads, and the tensor cores, see them after a barrier.
DEV void finish_older_copies() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
#if WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Four 8 x 8 matrices of halves. Lane 8m + r points at row r of matrix m.
DEV void load_matrices(u32* out, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)) : "memory");
}

// c (16 x 8 floats) += a (16 x 16 halves) times b (16 x 8 halves), each spread over the warp.
DEV void multiply_add(float* c, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if WARPGROUPS
// How the tensor cores find lines of 128 bytes, swizzled in groups of eight.
DEV u64 describe_lines(const void* first) {
  return shared_address(first) / 16 % (1 << 14) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define EIGHT(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
                    "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SIXTY_FOUR(c) EIGHT(c, 0), EIGHT(c, 8), EIGHT(c, 16), EIGHT(c, 24), \
                      EIGHT(c, 32), EIGHT(c, 40), EIGHT(c, 48), EIGHT(c, 56)

// Start c (64 x 128 floats, spread over the block) += a (64 x 16 halves) times b (16 x 128 halves).
DEV void group_multiply_add(float* c, u64 a, u64 b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      " %64, %65, 1, 1, 1, 0, 0;"
      : SIXTY_FOUR(c) : "l"(a), "l"(b) : "memory");
}

DEV void before_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void commit_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEV void await_group_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a use of c across the calls above.
DEV void pin_registers(float* c) { asm volatile("" : SIXTY_FOUR(c) :: "memory"); }
#endif

DEV u16 to_half(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

DEV float from_half(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
