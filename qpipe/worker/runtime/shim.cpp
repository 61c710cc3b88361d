// Lets the real ExecuTorch runtime call kernels and delegates that are written in Python.
// Everything else, the loader and the memory plan included, stays the runtime's own.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <array>
#include <utility>
#include <vector>

using namespace executorch::runtime;

namespace {

// One argument. bridge.py mirrors this layout.
struct Value {
  enum Kind : int64_t { kNone, kTensor, kInt, kDouble, kBool, kIntList, kDoubleList } kind;
  int64_t integer;  // the value, or a tensor's scalar type
  double real;
  int64_t length;  // of a list, or a tensor's rank
  const void* data;
  const int32_t* sizes;
  const int32_t* strides;
};

using Callback = bool (*)(int slot, const void* blob, size_t blob_size, const Value* values, size_t count);
Callback callback;

Value describe(const EValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    return {Value::kTensor, static_cast<int64_t>(tensor.scalar_type()), 0, tensor.dim(), tensor.const_data_ptr(),
            tensor.sizes().data(), tensor.strides().data()};
  }
  if (value.isIntList()) {
    const auto list = value.toIntList();
    return {Value::kIntList, 0, 0, static_cast<int64_t>(list.size()), list.data()};
  }
  if (value.isDoubleList()) {
    const auto list = value.toDoubleList();
    return {Value::kDoubleList, 0, 0, static_cast<int64_t>(list.size()), list.data()};
  }
  if (value.isInt()) return {Value::kInt, value.toInt()};
  if (value.isBool()) return {Value::kBool, value.toBool()};
  if (value.isDouble()) return {Value::kDouble, 0, value.toDouble()};
  return {Value::kNone};
}

bool call(int slot, const FreeableBuffer* blob, Span<EValue*> arguments) {
  std::vector<Value> values;
  for (const EValue* argument : arguments) values.push_back(describe(*argument));
  return callback(slot, blob ? blob->data() : nullptr, blob ? blob->size() : 0, values.data(), values.size());
}

// A kernel is a bare function pointer, so each slot needs a function of its own.
template <int Slot>
void kernel(KernelRuntimeContext& context, Span<EValue*> arguments) {
  if (!call(Slot, nullptr, arguments)) context.fail(Error::Internal);
}

template <int... Slots>
constexpr std::array<OpFunction, sizeof...(Slots)> make_kernels(std::integer_sequence<int, Slots...>) {
  return {kernel<Slots>...};
}

constexpr auto kKernels = make_kernels(std::make_integer_sequence<int, 64>());

class Delegate final : public BackendInterface {
 public:
  explicit Delegate(int slot) : slot_(slot) {}

  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* blob, ArrayRef<CompileSpec>) const override {
    return blob;
  }

  Error execute(BackendExecutionContext&, DelegateHandle* blob, Span<EValue*> arguments) const override {
    return call(slot_, static_cast<FreeableBuffer*>(blob), arguments) ? Error::Ok : Error::Internal;
  }

 private:
  int slot_;
};

}  // namespace

// The registries keep the name's pointer, and are never emptied.
extern "C" bool qpipe_register(const char* name, bool is_delegate, int slot, Callback function) {
  callback = function;
  if (is_delegate) return register_backend({strdup(name), new Delegate(slot)}) == Error::Ok;
  return slot < kKernels.size() && register_kernel(Kernel(strdup(name), kKernels[slot])) == Error::Ok;
}
