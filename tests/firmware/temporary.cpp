// Runs a program, and prints what each of its instructions takes from the temporary allocator. Usage: temporary PTE
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>

#include <fstream>
#include <iterator>
#include <vector>

using namespace executorch::runtime;

constexpr uint32_t kPlenty = 1 << 24;

struct Measuring final : MemoryAllocator {
  using MemoryAllocator::MemoryAllocator;
  void reset() override {
    taken = used_size();
    MemoryAllocator::reset();
  }
  size_t taken = 0;
};

int main(int, char** words) {
  runtime_init();
  std::ifstream file(words[1], std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  executorch::extension::BufferDataLoader loader(bytes.data(), bytes.size());
  auto program = Program::load(&loader);
  Span<uint8_t> arena(new uint8_t[kPlenty](), kPlenty);
  HierarchicalAllocator planned({&arena, 1});
  MemoryAllocator lasting(kPlenty, new uint8_t[kPlenty]);
  Measuring temporary(kPlenty, new uint8_t[kPlenty]);
  MemoryManager manager(&lasting, &planned, &temporary);
  auto method = program->load_method("forward", &manager);
  Error error;
  while ((error = method->step()) == Error::Ok) printf("%zu\n", temporary.taken);
  return error != Error::EndOfMethod;
}
