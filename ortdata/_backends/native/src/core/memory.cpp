#include "core/memory.h"

#include <atomic>
#include <queue>

#include "core/system.h"

namespace ortdata {
namespace {

constexpr Int kLine = 64, kWorthSaving = 1 << 22;
// A Scratch::Block. Not behind a lock, which a fork could copy while it is held.
std::atomic<void*> idle{nullptr};

// The memory that no buffer holds, as ranges in ascending order. There are few, however many
// buffers are alive.
class FreeRanges {
 public:
  // Gives the offset of the first range that is large enough.
  Int take(Int bytes) {
    auto range = ranges_.begin();
    while (range != ranges_.end() && range->end - range->start < bytes) ++range;
    if (range == ranges_.end()) fail("the tensors are too large");
    const Int offset = range->start;
    if ((range->start += bytes) == range->end) ranges_.erase(range);
    return offset;
  }

  void give_back(Int start, Int end) {
    auto next = ranges_.begin();
    while (next != ranges_.end() && next->start < start) ++next;
    if (next != ranges_.end() && next->start == end) {
      end = next->end;
      next = ranges_.erase(next);
    }
    if (next != ranges_.begin() && next[-1].end == start) {
      next[-1].end = end;
    } else {
      ranges_.insert(next, {start, end});
    }
  }

 private:
  struct Range {
    Int start, end;
  };
  std::vector<Range> ranges_{{0, Int(1) << 60}};
};

// Gives each buffer, as it starts, the lowest range that is free.
Int first_fit(std::vector<Lifetime*>& buffers) {
  std::stable_sort(buffers.begin(), buffers.end(),
                   [](const Lifetime* a, const Lifetime* b) { return a->first < b->first; });
  const auto ends_later = [](const Lifetime* a, const Lifetime* b) { return a->last > b->last; };
  std::priority_queue<Lifetime*, std::vector<Lifetime*>, decltype(ends_later)> live(ends_later);
  FreeRanges free;
  Int total = 0;
  for (Lifetime* buffer : buffers) {
    if (buffer->bytes == 0) continue;
    for (; !live.empty() && live.top()->last < buffer->first; live.pop()) {
      free.give_back(live.top()->offset, live.top()->offset + round_up(live.top()->bytes, kLine));
    }
    buffer->offset = free.take(round_up(buffer->bytes, kLine));
    live.push(buffer);
    total = std::max(total, buffer->offset + buffer->bytes);
  }
  return total;
}

}  // namespace

Int place(std::vector<Lifetime*> buffers) {
  const Int total = first_fit(buffers);
  if (total <= kWorthSaving) return total;
  // Large gradients come last, and fit none of the gaps that small activations have left. With time
  // reversed, they are placed first.
  std::vector<Lifetime> reversed;
  for (const Lifetime* each : buffers) reversed.push_back({each->bytes, -each->last, -each->first});
  std::vector<Lifetime*> order;
  for (Lifetime& each : reversed) order.push_back(&each);
  const Int other = first_fit(order);
  if (total - other <= kWorthSaving) return total;
  for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i]->offset = reversed[i].offset;
  return other;
}

// The head of its own mapping.
struct Scratch::Block {
  Int bytes;

  static void free(void* block) {
    if (block) unmap_memory(block, static_cast<Block*>(block)->bytes + kLine);
  }
};

Scratch::Scratch(Int bytes) : block_(static_cast<Block*>(idle.exchange(nullptr))) {
  if (block_ && block_->bytes >= bytes) return;
  Block::free(block_);
  // Pages cost nothing until they are touched, and a longer batch then keeps those that were.
  void* memory = map_memory(2 * bytes + kLine);
  if (memory) {
    bytes *= 2;
  } else {
    memory = map_memory(bytes + kLine);
  }
  if (!memory) fail("there is no memory for %lld MB", (long long)(bytes >> 20));
  block_ = new (memory) Block{bytes};
}

Scratch::~Scratch() { Block::free(idle.exchange(block_)); }

char* Scratch::at(const Lifetime& buffer) {
#if defined(__SANITIZE_ADDRESS__)
  // Or the sanitizer could not see a kernel stray from one buffer into the next.
  return apart_.emplace_back(std::max<Int>(buffer.bytes, 1), char(0xFF)).data();
#else
  return reinterpret_cast<char*>(block_) + kLine + buffer.offset;
#endif
}

void Scratch::release_idle() { Block::free(idle.exchange(nullptr)); }

}  // namespace ortdata
