// For the catalog's tests: calls with awkward signatures, as the real headers declare them. Each
// prints its name, its 12 argument slots, and the struct that it passed by pointer, if any.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>

#include <cstdio>
#include <cstring>

// These are declared here because their headers need a HIP compiler, or RCCL.
struct UniqueId {
  char bytes[128];
};
int hipExtModuleLaunchKernel(hipFunction_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t,
                             uint32_t, size_t, hipStream_t, void **, void **, hipEvent_t,
                             hipEvent_t, uint32_t);
int ncclCommInitRank(void **, int, UniqueId, int);
int ncclReduce(const void *, void *, size_t, int, int, int, void *, hipStream_t);

using Word = unsigned long;
static const char *name;
static Word pointee[20];

static void print(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j,
                  Word k, Word l) {
  const Word slots[] = {a, b, c, d, e, f, g, h, i, j, k, l};
  printf("%s", name);
  for (Word word : slots) printf(" %lu", word);
  for (Word word : pointee) printf(" %lu", word);
  puts("");
}
static void *volatile callee = (void *)print;

#define CALL(function, ...) (name = #function, ((decltype(&function))callee)(__VA_ARGS__))

int main() {
  void *function = (void *)0xf, *dst = (void *)0xd, *src = (void *)0xc, *out;
  auto module_function = (hipFunction_t)function;
  auto stream = (hipStream_t)5;
  dim3 grid(1, 2, 3), block(4, 5, 6);
  hipExtent extent = {30, 4, 2};

  CALL(hipLaunchKernel, function, grid, block, &out, 7, stream);
  CALL(hipModuleLaunchKernel, module_function, 1, 2, 3, 4, 5, 6, 7, stream, &out, &out);
  CALL(hipExtModuleLaunchKernel, module_function, 1, 2, 3, 4, 5, 6, 7, stream, 0, 0, 0, 0, 0);
  CALL(hipConfigureCall, grid, block, 7, stream);
  CALL(hipMemcpy2DToArrayAsync, (hipArray *)dst, 8, 9, src, 64, 30, 4, hipMemcpyHostToDevice,
       stream);
  CALL(hipMemset3DAsync, {dst, 64, 1, 1}, -1, extent, stream);
  CALL(hipMalloc3DArray, (hipArray **)&out, nullptr, extent, 9);
  CALL(hipIpcOpenMemHandle, &out, {}, 9);
  CALL(hsa_amd_memory_async_copy, dst, {1}, src, {2}, 120, 0, nullptr, {3});
  CALL(ncclCommInitRank, &out, 8, {}, 3);
  CALL(ncclReduce, &out, &out, 10, 9, 2, 3, src, stream);

  hipMemcpy3DParms box = {};
  box.srcPtr.ptr = src;
  box.dstPtr.ptr = dst;
  box.extent = extent;
  box.kind = hipMemcpyDeviceToHost;
  memcpy(pointee, &box, sizeof box);
  CALL(hipMemcpy3DAsync, &box, stream);

  hip_Memcpy2D rectangle = {};
  rectangle.WidthInBytes = 30;
  rectangle.Height = 4;
  memcpy(pointee, &rectangle, sizeof rectangle);
  CALL(hipMemcpyParam2D, &rectangle);
}
