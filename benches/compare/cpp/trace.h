// Reads an uncompressed allocation trace; the format is in docs/replay.md.
#pragma once
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

// `slot` is unique among live allocations, which keeps the replayer's table small.
struct Event {
  char kind;
  uint16_t stream = 0;
  uint32_t slot = 0;
  size_t size = 0;
};

struct Trace {
  std::vector<Event> events;
  size_t slots = 0, streams = 1, allocations = 0, peak_live = 0;

  explicit Trace(const std::string& path) {
    std::ifstream file(path);
    std::vector<Event> made;  // Every allocation so far; kind is 'f' once freed.
    std::vector<uint32_t> spare;
    size_t live = 0;
    for (std::string line; getline(file, line);) {
      if (line.empty() || line[0] == '#' || line[0] == 'S') continue;
      Event event{line[0]};
      size_t first = 0;
      int fields = sscanf(line.c_str() + 1, "%zu %hu", &first, &event.stream);
      bool names_live = first >= 1 && first <= made.size() && made[made.size() - first].kind == 'a';
      if (event.kind == 'a' && fields == 2 && first) {
        if (spare.empty()) spare.push_back(slots++);
        event.slot = spare.back(), event.size = first;
        spare.pop_back();
        made.push_back(event);
        peak_live = std::max(peak_live, live += first);
      } else if (event.kind == 'f' && fields == 1 && names_live) {
        Event& origin = made[made.size() - first];
        origin.kind = 'f';
        event = origin;
        spare.push_back(event.slot);
        live -= event.size;
      } else if (event.kind == 'r' && fields == 2 && names_live) {
        event.slot = made[made.size() - first].slot;
      } else if (event.kind != 's') {
        throw std::runtime_error("bad trace line: " + line);
      }
      streams = std::max<size_t>(streams, event.stream + 1);
      events.push_back(event);
    }
    allocations = made.size();
    if (!allocations) throw std::runtime_error("the trace has no allocations");
  }
};
