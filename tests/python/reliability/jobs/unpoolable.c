/* Linked into a program, makes every simulated device fail caulk's probe. */
#include <dlfcn.h>
#include <stdint.h>

__attribute__((constructor)) static void refuse_to_map(void) {
  enum { NOT_SUPPORTED = 801 };
  void (*keep_failing)(const char*, uint64_t, int) = dlsym(RTLD_DEFAULT, "simgpu_keep_failing");
  keep_failing("cuMemMap", 1, NOT_SUPPORTED);
}
