// Uses caulk beneath LibTorch, with no Python. Prints a line for each thing that works.
#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <cstdio>
#include <cstring>

namespace caching = c10::cuda::CUDACachingAllocator;
namespace pluggable = torch::cuda::CUDAPluggableAllocator;

extern "C" int run_job(const char* path) {
  constexpr size_t kSize = 64 << 20;
  void* caulk = dlopen(path, RTLD_NOW);
  pluggable::changeCurrentAllocator(pluggable::createCustomAllocator(
      (void* (*)(size_t, int, cudaStream_t))dlsym(caulk, "caulk_malloc"),
      (void (*)(void*, size_t, int, cudaStream_t))dlsym(caulk, "caulk_free")));
  at::detail::getCUDAHooks().init();

  c10::DataPtr block = caching::get()->allocate(kSize);
  if (caching::getDeviceStats(0).allocated_bytes[0].current == kSize) puts("statistics");

  void* address = block.get();
  c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  C10_CUDA_CHECK(cudaMemsetAsync(address, 0, kSize, side));
  caching::recordStream(block, side);
  block.clear();
  if (caching::get()->allocate(kSize).get() != address) puts("record_stream");

  try {
    caching::get()->allocate(size_t{1} << 40);
  } catch (const c10::OutOfMemoryError& error) {
    if (strstr(error.what(), "CUDA out of memory.")) puts("out_of_memory");
  }

  caching::emptyCache();
  if (caching::getDeviceStats(0).reserved_bytes[0].current == 0) puts("empty_cache");
  return 0;
}
