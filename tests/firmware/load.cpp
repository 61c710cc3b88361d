// Loads a program with ordinary allocators of the given sizes, and prints the error and what the method allocator gave.
// Usage: load PTE METHOD_BYTES TEMP_BYTES NAME... Each name is a kernel or backend that the wheel lacks.
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>

#include <fstream>
#include <iterator>
#include <vector>

using namespace executorch::runtime;

struct Idle final : BackendInterface {
  bool is_available() const override { return true; }
  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* blob, ArrayRef<CompileSpec>) const override {
    return blob;
  }
  Error execute(BackendExecutionContext&, DelegateHandle*, Span<EValue*>) const override { return Error::Ok; }
};

int main(int count, char** words) {
  runtime_init();
  for (const char* name : std::vector(words + 4, words + count)) {
    if (strstr(name, "::") && !registry_has_op_function(name)) {
      (void)register_kernel(Kernel(name, [](KernelRuntimeContext&, Span<EValue*>) {}));
    } else if (!strstr(name, "::") && !get_backend_class(name)) {
      (void)register_backend({name, new Idle});
    }
  }
  std::ifstream file(words[1], std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  executorch::extension::BufferDataLoader loader(bytes.data(), bytes.size());
  auto program = Program::load(&loader);
  const size_t arena_size = program->method_meta("forward")->memory_planned_buffer_size(0).get();
  Span<uint8_t> arena(new uint8_t[arena_size], arena_size);
  HierarchicalAllocator planned({&arena, 1});
  MemoryAllocator method(atoi(words[2]), new uint8_t[atoi(words[2])]), temp(atoi(words[3]), new uint8_t[atoi(words[3])]);
  MemoryManager manager(&method, &planned, &temp);
  const Error error = program->load_method("forward", &manager).error();
  printf("%d %zu\n", static_cast<int>(error), method.used_size());
}
