#include "core/memory.h"

#include <sys/mman.h>

#include <atomic>

namespace ortdata {
namespace {

constexpr Int kLine = 64;
// A Scratch::Block. Not behind a lock, which a fork could copy while it is held.
std::atomic<void*> idle{nullptr};

}  // namespace

Int place(std::vector<Lifetime*> buffers) {
  std::stable_sort(buffers.begin(), buffers.end(),
                   [](const Lifetime* a, const Lifetime* b) { return a->first < b->first; });
  std::vector<const Lifetime*> live;  // By offset.
  Int total = 0;
  for (Lifetime* buffer : buffers) {
    const auto has_ended = [&](const Lifetime* other) { return other->last < buffer->first; };
    live.erase(std::remove_if(live.begin(), live.end(), has_ended), live.end());
    Int offset = 0;
    auto next = live.begin();
    for (; next != live.end() && (*next)->offset < offset + buffer->bytes; ++next) {
      offset = round_up((*next)->offset + (*next)->bytes, kLine);
    }
    buffer->offset = offset;
    live.insert(next, buffer);
    total = std::max(total, offset + buffer->bytes);
  }
  return total;
}

// The head of its own mapping.
struct Scratch::Block {
  Int bytes;

  static void free(void* block) {
    if (block) munmap(block, static_cast<Block*>(block)->bytes + kLine);
  }
};

Scratch::Scratch(Int bytes) : block_(static_cast<Block*>(idle.exchange(nullptr))) {
  if (block_ && block_->bytes >= bytes) return;
  Block::free(block_);
  void* memory =
      mmap(nullptr, bytes + kLine, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (memory == MAP_FAILED) fail("there is no memory for %lld MB", (long long)(bytes >> 20));
#if defined(MADV_HUGEPAGE)
  madvise(memory, bytes + kLine, MADV_HUGEPAGE);
#endif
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
