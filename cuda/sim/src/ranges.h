// A first-fit allocator of integer ranges. Zero is never a valid start.
#pragma once
#include "sim.h"

namespace sim {

class Ranges {
 public:
  Ranges(uintptr_t base, size_t size) : free_{{base, {size}}} {}

  // Returns the start of the range taken, or 0. `hint` is honoured if it is free.
  uintptr_t take(size_t size, size_t alignment, uintptr_t hint = 0) {
    if (auto it = find_range(free_, hint); it != free_.end() && carve(it, hint, size)) return hint;
    for (auto it = free_.begin(); it != free_.end(); ++it)
      if (uintptr_t start = round_up(it->first, alignment); carve(it, start, size)) return start;
    return 0;
  }

  void give(uintptr_t base, size_t size) {
    if (auto next = free_.extract(base + size)) size += next.mapped().size;
    if (auto previous = find_range(free_, base - 1); previous != free_.end())
      previous->second.size += size;
    else
      free_[base] = {size};
  }

 private:
  struct Span {
    size_t size;
  };
  std::map<uintptr_t, Span> free_;

  bool carve(std::map<uintptr_t, Span>::iterator it, uintptr_t start, size_t size) {
    uintptr_t base = it->first, end = base + it->second.size;
    if (start > end || size > end - start) return false;
    free_.erase(it);
    if (start > base) free_[base] = {start - base};
    if (start + size < end) free_[start + size] = {end - start - size};
    return true;
  }
};

}  // namespace sim
