// Gives torch's CPU build the two things that it lacks to handle tensors that say they are on a GPU: a notion of the
// current device and stream, and the answer that CUDA is there. It also lets Python relabel a tensor's memory.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr c10::DeviceIndex kCards = 16;
constexpr int kHost = -1;
c10::DeviceIndex current_card = 0;

c10::Device device_at(int index) {
  if (index == kHost) {
    return c10::Device(c10::kCPU);
  }
  return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

c10::Stream only_stream(c10::Device device) {
  return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : device_at(current_card));
}

// All work is done by the time that a call returns, so one stream serves for all, and every event has happened.
class Cards final : public c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
 public:
  c10::Device getDevice() const override { return device_at(current_card); }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::DeviceIndex deviceCount() const noexcept override { return kCards; }

  c10::Stream getStream(c10::Device device) const noexcept override { return only_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return only_stream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return only_stream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return only_stream(stream.device()); }

  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

C10_REGISTER_GUARD_IMPL(CUDA, Cards);

}  // namespace

namespace at {

// torch looks its hooks up under this very name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isAvailable() const override { return true; }
  void init() const override {}

  DeviceIndex deviceCount() const override { return kCards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

extern "C" {

int get_card() { return current_card; }

void set_card(int index) { current_card = static_cast<c10::DeviceIndex>(index); }

void label_storage(c10::StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device_at(index));
}

// A tensor knows its device three times over: in its storage, in its dispatch keys, and in a copy of its own.
void label_tensor(c10::TensorImpl* tensor, int index) {
  const c10::Storage storage = tensor->unsafe_storage();
  label_storage(storage.unsafeGetStorageImpl(), index);
  tensor->_change_backend_component_keys(device_at(index));

  // Setting the storage is the one way to have that copy taken anew, and a detached tensor forbids it.
  const bool was_changeable = tensor->allow_tensor_metadata_change();
  tensor->set_allow_tensor_metadata_change(true);
  tensor->set_storage_keep_dtype(storage);
  tensor->set_allow_tensor_metadata_change(was_changeable);
}

}  // extern "C"
