// Leaks at one line and grows at another, until epoch 5. Lines are marked `at: NAME`.
#include <stddef.h>
#include <sys/wait.h>
#include <unistd.h>

#include "caulk.h"

enum { MIB = 1 << 20, EPOCHS = 7, LAST_LEAK = 4, STEPS = 3 };

static void step(int leaks) {
  static void* cache;
  static size_t size;
  void* scratch = caulk_malloc(8 * MIB, 0, NULL);
  if (leaks) {
    caulk_malloc(MIB, 0, NULL);                        // at: leak
    void* larger = caulk_malloc(size + MIB, 0, NULL);  // at: cache
    caulk_free(cache, size, 0, NULL);
    cache = larger;
    size += MIB;
  }
  caulk_free(scratch, 8 * MIB, 0, NULL);
}

int main(void) {
  caulk_malloc(64 * MIB, 0, NULL);
  for (int epoch = 0; epoch < EPOCHS; ++epoch) {
    for (int i = 0; i < STEPS; ++i) step(epoch <= LAST_LEAK);
    caulk_epoch();
    if (chdir("/")) return 1;
  }
  if (fork() == 0) {
    caulk_epoch();
    _exit(0);
  }
  wait(NULL);
  _exit(0);  // Flushes nothing.
}
