// Copies and fills. Bytes move when the work is submitted, or when its graph is launched.
#include <algorithm>
#include <cstring>

#include "sim.h"

namespace sim {

// Rejects a device range unless all of it is allocated, or mapped and accessible.
static CUresult check_range(uintptr_t address, size_t size) {
  if (!is_device_address(address)) return CUDA_SUCCESS;
  for (uintptr_t end = address + size; address < end;) {
    Extent extent = find_device_memory(address);
    if (!extent.accessible) {
      COUNT("bad_access");
      return CUDA_ERROR_INVALID_VALUE;
    }
    address = extent.base + extent.size;
  }
  return CUDA_SUCCESS;
}

API bool simgpu_is_backed(const void* address, size_t size) {
  LOCK();
  return is_device_address(uintptr_t(address)) && check_range(uintptr_t(address), size) == CUDA_SUCCESS;
}

static bool moves_bytes(size_t size) { return config().backed && size <= config().copy_limit; }

static CUresult copy(uintptr_t to, uintptr_t from, size_t size) {
  TRY(check_range(to, size));
  TRY(check_range(from, size));
  if (moves_bytes(size) || (!is_device_address(to) && !is_device_address(from)))
    memmove((void*)to, (void*)from, size);
  else if (!is_device_address(to))
    memset((void*)to, 0, size);
  return CUDA_SUCCESS;
}

template <class T>
static CUresult fill(uintptr_t to, T value, size_t count) {
  TRY(check_range(to, count * sizeof(T)));
  if (moves_bytes(count * sizeof(T)) || !is_device_address(to)) std::fill_n((T*)to, count, value);
  return CUDA_SUCCESS;
}

API CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER("cuMemcpy");
  return submit(stream, [=] { return copy(to, from, size); });
}

API CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                               size_t size, CUstream stream) {
  ENTER("cuMemcpyPeerAsync");
  TRY(check_context(to_context));
  TRY(check_context(from_context));
  return submit(stream, [=] { return copy(to, from, size); });
}

API CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  TRY(cuMemcpyAsync(to, from, size, nullptr));
  return cuStreamSynchronize(nullptr);
}

API CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  ENTER("cuMemset");
  return submit(stream, [=] { return fill(to, value, count); });
}

API CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  ENTER("cuMemset");
  return submit(stream, [=] { return fill(to, value, count); });
}

API CUresult cuMemsetD8(CUdeviceptr to, unsigned char v, size_t n) {
  return cuMemsetD8Async(to, v, n, nullptr);
}
API CUresult cuMemsetD32(CUdeviceptr to, unsigned v, size_t n) { return cuMemsetD32Async(to, v, n, nullptr); }
API CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t n) {
  return cuMemcpy(to, CUdeviceptr(from), n);
}
API CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t n) { return cuMemcpy(CUdeviceptr(to), from, n); }
API CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t n) {
  return cuMemcpyAsync(to, from, n, nullptr);
}
API CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t n, CUstream s) {
  return cuMemcpyAsync(to, CUdeviceptr(from), n, s);
}
API CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t n, CUstream s) {
  return cuMemcpyAsync(CUdeviceptr(to), from, n, s);
}
API CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) {
  return cuMemcpyAsync(to, from, n, s);
}

}  // namespace sim
