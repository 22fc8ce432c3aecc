/* Uses include/caulk.h with neither Python nor torch. Exits with the line of the first check that fails. */
#include <stdlib.h>

#include "caulk.h"

#define CHECK(condition) \
  if (!(condition)) exit(__LINE__)

enum { MIB = 1 << 20 };

static caulk_stats read_stats(void) {
  caulk_stats stats = {.size = sizeof stats};
  CHECK(caulk_get_stats(0, &stats) == 0 && stats.size == sizeof stats);
  return stats;
}

int main(void) {
  CHECK(caulk_malloc(0, 0, NULL) == NULL);
  caulk_free(NULL, 0, 0, NULL);

  void* small = caulk_malloc(1, 0, NULL);
  void* large = caulk_malloc(64 * MIB, 0, NULL);
  CHECK(small && large && (uintptr_t)small % 512 == 0);
  CHECK(read_stats().live_bytes == 512 + 64 * MIB && read_stats().live_blocks == 2);

  CHECK(caulk_malloc((size_t)1 << 40, 0, NULL) == NULL && read_stats().out_of_memory == 1);
  CHECK(caulk_malloc(1, -1, NULL) == NULL);

  /* A program built against an older, shorter struct. */
  caulk_stats older = {.size = offsetof(caulk_stats, peak_live_bytes), .peak_live_bytes = 7};
  CHECK(caulk_get_stats(0, &older) == 0 && older.live_bytes > 0 && older.peak_live_bytes == 7);

  caulk_free(small, 1, 0, NULL);
  caulk_free(large, 64 * MIB, 0, NULL);
  caulk_free(large, 64 * MIB, 0, NULL);
  caulk_empty_cache();
  CHECK(read_stats().reserved_bytes == 0 && read_stats().peak_live_bytes == 512 + 64 * MIB);
  return 0;
}
