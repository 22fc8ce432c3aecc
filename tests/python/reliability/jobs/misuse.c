/* Misuses the C interface, one case after another. Each case prints its name and then what caulk says.
 * On the simulated GPU a block is host memory, so a bystander's bytes can be checked after each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "caulk.h"

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define CASE(name, ...) \
  do {                  \
    begin(name);        \
    __VA_ARGS__;        \
    check_bystander();  \
  } while (0)

enum { SIZE = 4096, MARK = 0x5a };

static char* bystander;

static void begin(const char* name) { fprintf(stderr, "== %s\n", name); }

static caulk_stats read_stats(void) {
  caulk_stats stats = {.size = sizeof stats};
  CHECK(caulk_get_stats(0, &stats) == 0);
  return stats;
}

/* It must still be live, so that the next block does not land on it. */
static void check_bystander(void) {
  char* next = caulk_malloc(SIZE, 0, NULL);
  CHECK(next && read_stats().live_blocks == 2 && read_stats().live_bytes == 2 * SIZE);
  memset(next, 0, SIZE);
  caulk_free(next, SIZE, 0, NULL);
  for (int i = 0; i < SIZE; i++) CHECK(bystander[i] == MARK);
}

static char* freed_block(size_t size) {
  char* block = caulk_malloc(size, 0, NULL);
  caulk_free(block, size, 0, NULL);
  return block;
}

static void free_again_after_reuse(void) {
  char *old = freed_block(1000), *new = caulk_malloc(900, 0, NULL);
  CHECK(new == old);
  caulk_free(old, 1000, 0, NULL);
  CHECK(read_stats().live_blocks == 2);
  caulk_free(new, 900, 0, NULL);
}

static void free_again_after_emptying(void) {
  char* block = freed_block(8 << 20);
  caulk_empty_cache();
  caulk_free(block, 8 << 20, 0, NULL);
}

/* A value near a boundary, or any at all. */
static uint64_t odd_value(void) {
  uint64_t any = (uint64_t)random() << 33 ^ (uint64_t)random() << 11 ^ random();
  uint64_t choices[] = {any, any >> random() % 64, ((uint64_t)1 << random() % 64) + random() % 3 - 1,
                        -any % 99};
  return choices[random() % 4];
}

static void misuse_at_random(long calls) {
  for (long call = 0; call < calls; call++) {
    char* wild = (char*)(odd_value() + (random() % 2 ? (uintptr_t)bystander : 0));
    size_t size = odd_value();
    int device = random() % 2 ? 0 : (int)odd_value();
    if (wild == bystander) wild++;
    switch (random() % 16) {
      case 0:
        caulk_free(caulk_malloc(size >> 24 ? size | (size_t)1 << 40 : size, device, NULL), 0, device, NULL);
        break;
      case 1:
        caulk_free(bystander, size == SIZE || size == 0 ? 1 : size, device, NULL);
        break;
      case 2:
        caulk_record_stream(wild, NULL);
        break;
      default:
        caulk_free(wild, size, device, NULL);
    }
    if (call % 64 == 0) check_bystander();
  }
}

int main(int count, char** words) {
  CHECK(count == 2);
  char on_stack, *on_heap = malloc(SIZE);
  begin("before any block");
  caulk_free(on_heap, SIZE, 0, NULL);
  caulk_empty_cache();
  CHECK((bystander = caulk_malloc(SIZE, 0, NULL)));
  memset(bystander, MARK, SIZE);

  CASE("null", caulk_free(NULL, SIZE, 0, NULL), caulk_record_stream(NULL, NULL));
  CASE("zero size", CHECK(!caulk_malloc(0, 0, NULL)));
  CASE("double free", caulk_free(freed_block(SIZE), SIZE, 0, NULL));
  CASE("double free after reuse", free_again_after_reuse());
  CASE("double free after emptying", free_again_after_emptying());
  CASE("interior pointer", caulk_free(bystander + 512, SIZE, 0, NULL));
  CASE("heap pointer", caulk_free(on_heap, SIZE, 0, NULL));
  CASE("stack pointer", caulk_free(&on_stack, 1, 0, NULL));
  CASE("highest pointer", caulk_free((void*)-1, 1, 0, NULL));
  CASE("free with the wrong size", caulk_free(bystander, SIZE - 1, 0, NULL));
  CASE("free on the wrong device", caulk_free(bystander, SIZE, 1, NULL));
  CASE("free with no size", caulk_free(caulk_malloc(1, 0, NULL), 0, -1, NULL));
  CASE("record an interior pointer", caulk_record_stream(bystander + SIZE - 1, NULL));
  CASE("record a freed block", caulk_record_stream(freed_block(SIZE), NULL));
  CASE("record a heap pointer", caulk_record_stream(on_heap, NULL));
  CASE("huge size", CHECK(!caulk_malloc((size_t)1 << 50, 0, NULL)));
  CASE("largest size", CHECK(!caulk_malloc(INT64_MAX, 0, NULL)));
  CASE("negative size", CHECK(!caulk_malloc(-1, 0, NULL)));
  CASE("most negative size", CHECK(!caulk_malloc(INT64_MIN, 0, NULL)));
  CASE("negative device", CHECK(!caulk_malloc(1, -1, NULL)));
  CASE("impossible device", CHECK(!caulk_malloc(1, 256, NULL)));
  CASE("absent device", CHECK(!caulk_malloc(1, 2, NULL)));
  CASE("statistics of a bad device", CHECK(caulk_get_stats(-1, &(caulk_stats){.size = 64}) == -1));
  CASE("statistics into null", CHECK(caulk_get_stats(0, NULL) == -1));
  CASE("statistics with no size", CHECK(caulk_get_stats(0, &(caulk_stats){0}) == -1));
  CASE("at random", misuse_at_random(atol(words[1])));

  begin("end");
  caulk_free(bystander, SIZE, 0, NULL);
  caulk_empty_cache();
  CHECK(read_stats().live_blocks == 0 && read_stats().reserved_bytes == 0);
  free(on_heap);
  return 0;
}
