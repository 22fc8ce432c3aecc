/* Somebody else's pluggable allocator, for the simulated GPU. */
#include <stddef.h>

int cudaMalloc(void** block, size_t size);
int cudaFree(void* block);

void* other_malloc(size_t size, int device, void* stream) {
  void* block = NULL;
  cudaMalloc(&block, size);
  return block;
}

void other_free(void* block, size_t size, int device, void* stream) { cudaFree(block); }
