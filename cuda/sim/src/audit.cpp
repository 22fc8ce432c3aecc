// Judges an allocator. A test declares each block's life, and the first misuse of memory is kept.
//
// A block counts as used by everything submitted to its streams before it is freed. Work counts as
// finished only once the host has seen it finish, so a race is found even when the timing is lucky.
#include "sim.h"

namespace sim {

struct Block {
  size_t size;
  std::vector<Stream*> streams;
};

// What was in flight when a block was freed: on the streams it declared, and on the whole device.
struct Freed {
  Stream* owner;
  Frontier declared, everything;
};

// What last happened to each byte of one address space. A null `work` marks a live block.
class History {
 public:
  using LastWork = std::shared_ptr<const Freed>;

  void write(uint64_t base, size_t size, const LastWork& work) {
    auto first = split(base), last = split(base + size);
    spans_.emplace_hint(spans_.erase(first, last), base, Span{size, work});
  }

  template <class Test>
  bool any(uint64_t base, size_t size, Test test) {
    auto it = find_range(spans_, base);
    for (it = it != spans_.end() ? it : spans_.lower_bound(base);
         it != spans_.end() && it->first < base + size; ++it)
      if (test(it->second.work)) return true;
    return false;
  }

  bool live(uint64_t base, size_t size) {
    return any(base, size, [](const LastWork& work) { return !work; });
  }

  // True if some work on these bytes has not finished and does not precede `after`.
  bool in_flight(uint64_t base, size_t size, const Frontier& after) {
    return any(base, size, [&](const LastWork& work) { return work && !precedes(work->declared, after); });
  }

  // A program may read a block on any stream and order only the owning stream after that read, so
  // bytes that change stream must wait for the whole device.
  bool taken_early(uint64_t base, size_t size, Stream* taker) {
    return any(base, size, [&](const LastWork& work) {
      return work && work->owner != taker && !precedes(work->everything, taker->frontier);
    });
  }

 private:
  struct Span {
    size_t size;
    LastWork work;
  };
  std::map<uint64_t, Span> spans_;

  // Returns the first span that starts at or after `at`, cutting one in two if need be.
  std::map<uint64_t, Span>::iterator split(uint64_t at) {
    auto it = find_range(spans_, at);
    if (it == spans_.end()) return spans_.lower_bound(at);
    if (it->first == at) return it;
    Span tail{it->first + it->second.size - at, it->second.work};
    it->second.size -= tail.size;
    return spans_.emplace_hint(std::next(it), at, std::move(tail));
  }
};

static auto& blocks = immortal<std::map<uintptr_t, Block>>();
static auto& by_address = immortal<History>();
static auto& by_physical = immortal<History>();
static const char* first_fault = nullptr;

static void fault_if(bool wrong, const char* text) {
  if (wrong && !first_fault) first_fault = text;
}

// Calls `visit(physical, size)` for each piece of memory behind a range of addresses.
template <class Visit>
static void for_each_piece(uintptr_t address, size_t size, Visit visit) {
  for (uintptr_t end = address + size; address < end;) {
    Extent extent = find_device_memory(address);
    if (!extent.accessible) return fault_if(true, "a live block is not backed by device memory");
    size_t length = std::min(end, extent.base + extent.size) - address;
    visit(extent.physical + (address - extent.base), length);
    address += length;
  }
}

static void add_stream(Block& block, CUstream handle) {
  Stream* stream;
  if (find_stream(handle, &stream)) return fault_if(true, "a block names an unknown stream");
  block.streams.push_back(stream);
}

void audit_removal(uintptr_t base, size_t size) {
  fault_if(by_address.live(base, size), "memory was unmapped or freed under a live block");
  fault_if(by_address.in_flight(base, size, {}), "memory was unmapped under unfinished work");
}

API void simgpu_block_allocated(const void* pointer, size_t size, CUstream stream) {
  LOCK();
  constexpr size_t kAlignment = 512;
  uintptr_t address = uintptr_t(pointer);
  fault_if(address % kAlignment, "a block is not aligned to 512 bytes");
  fault_if(by_address.live(address, size), "two live blocks overlap");
  Block& block = blocks[address] = {size};
  add_stream(block, stream);
  if (first_fault) return;
  by_address.write(address, size, nullptr);
  for_each_piece(address, size, [&](uint64_t physical, size_t length) {
    fault_if(by_physical.live(physical, length), "live blocks share physical bytes");
    fault_if(by_physical.in_flight(physical, length, block.streams[0]->frontier),
             "a block reuses bytes that another stream may still be using");
    fault_if(by_physical.taken_early(physical, length, block.streams[0]),
             "bytes changed stream before a device-wide fence");
    by_physical.write(physical, length, nullptr);
  });
}

API void simgpu_block_shared(const void* pointer, CUstream stream) {
  LOCK();
  auto it = blocks.find(uintptr_t(pointer));
  if (it == blocks.end()) return fault_if(true, "an unknown block was shared");
  add_stream(it->second, stream);
}

API void simgpu_block_freeing(const void* pointer) {
  LOCK();
  auto entry = blocks.extract(uintptr_t(pointer));
  if (!entry) return fault_if(true, "an unknown block was freed");
  Stream* owner = entry.mapped().streams[0];
  auto work = std::make_shared<Freed>(owner, Frontier{}, all_work(owner->device));
  for (Stream* stream : entry.mapped().streams)
    if (auto last = stream->frontier.find(stream); last != stream->frontier.end())
      work->declared.insert(*last);
  by_address.write(entry.key(), entry.mapped().size, work);
  for_each_piece(entry.key(), entry.mapped().size,
                 [&](uint64_t physical, size_t length) { by_physical.write(physical, length, work); });
}

// Describes the first fault; null if there has been none.
API const char* simgpu_fault() {
  LOCK();
  return first_fault;
}

}  // namespace sim
