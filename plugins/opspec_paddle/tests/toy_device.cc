// A Paddle custom device called "toy", whose memory is the host's. Paddle runs each operation on the
// CPU and copies the result back. It cannot do so for empty tensors, nor for views: this has one
// kernel, which makes a view dense.
#include <cstdlib>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/core/kernel_registry.h"

namespace {

const auto succeed = [](auto...) { return C_SUCCESS; };

C_Status allocate(const C_Device, void** memory, size_t size) {
  return posix_memalign(memory, 256, size) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status release(const C_Device, void* memory, size_t) {
  free(memory);
  return C_SUCCESS;
}

C_Status copy(const C_Device, void* target, const void* source, size_t size) {
  memcpy(target, source, size);
  return C_SUCCESS;
}

}  // namespace

template <typename T, typename Context>
void Contiguous(const Context& context, const phi::DenseTensor& view, phi::DenseTensor* dense) {
  const phi::DenseTensorMeta meta(view.dtype(), view.dims());
  dense->set_meta(meta);
  T* target = context.template Alloc<T>(dense);
  for (int64_t index = 0; index < view.numel(); ++index) {
    int64_t rest = index, offset = 0;
    for (int axis = view.dims().size() - 1; axis >= 0; --axis) {
      offset += rest % view.dims()[axis] * view.strides()[axis];
      rest /= view.dims()[axis];
    }
    target[index] = view.data<T>()[offset];
  }
}

PD_REGISTER_PLUGIN_KERNEL(
    contiguous, toy, ALL_LAYOUT, Contiguous, bool, int, int64_t, float, double, phi::bfloat16, phi::float16) {}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("toy");
  params->sub_device_type = const_cast<char*>("v1");

  C_DeviceInterface& device = *params->interface;
  device.set_device = device.synchronize_device = succeed;
  device.get_device = [](C_Device current) { return current->id = 0, C_SUCCESS; };
  device.create_stream = succeed;
  device.destroy_stream = device.synchronize_stream = succeed;
  device.create_event = succeed;
  device.record_event = device.stream_wait_event = succeed;
  device.destroy_event = device.synchronize_event = succeed;
  device.device_memory_allocate = allocate;
  device.device_memory_deallocate = release;
  device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = copy;
  device.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return *ids = 0, C_SUCCESS; };
  device.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* spare) {
    return *total = *spare = 1ul << 32, C_SUCCESS;
  };
}
