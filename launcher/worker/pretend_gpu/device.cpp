// Gives torch what it needs to handle tensors that say they are on a GPU: a notion of the current device and stream,
// and the answer that CUDA is there. It also lets Python relabel a tensor's memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace {

constexpr c10::DeviceIndex kCards = 16;
constexpr int kHost = -1;
c10::DeviceIndex current_card = 0;
thread_local c10::StreamId current_stream = 0;
c10::StreamId streams_made = 0;

c10::Device device_at(int index) {
  if (index == kHost) {
    return c10::Device(c10::kCPU);
  }
  return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : device_at(current_card), id);
}

// All work is done by the time that a call returns, so every event has happened. Streams are still told apart,
// because torch's allocator keeps a pool for each.
class Cards final : public c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
 public:
  c10::Device getDevice() const override { return device_at(current_card); }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::DeviceIndex deviceCount() const noexcept override { return kCards; }

  c10::Stream getStream(c10::Device device) const noexcept override { return stream_on(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream_on(device, ++streams_made); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 1; }
};

// A large block is only address space until something writes to it. Every block begins as zeros.
class Reserving final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) {
      return {nullptr, device_at(kHost)};
    }
    if (size < kLargeBytes) {
      void* start = std::aligned_alloc(kAlignment, (size + kAlignment - 1) / kAlignment * kAlignment);
      TORCH_CHECK(start, "The rehearsal is out of memory.");
      return {std::memset(start, 0, size), start, &std::free, device_at(kHost)};
    }
    if (Mapping* spare = take_spare(size)) {
      return {spare->start, spare, &unmap, device_at(kHost)};
    }
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(start != MAP_FAILED, "The rehearsal is out of address space. Check `ulimit -v`.");
    return {start, new Mapping{start, size}, &unmap, device_at(kHost)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

 private:
  static constexpr size_t kLargeBytes = 65536;
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kSpares = 4093;
  static constexpr size_t kSparesOfASize = 8;

  struct Mapping {
    void* start;
    size_t size;
  };

  // A model's layers ask for the same sizes over and over, and emptying a mapping is faster than making one.
  static inline std::array<std::atomic<Mapping*>, kSpares> spares{};

  static Mapping* take_spare(size_t size) {
    for (size_t turn = 0; turn < kSparesOfASize; ++turn) {
      std::atomic<Mapping*>& place = spares[(size + turn) % kSpares];
      Mapping* spare = place.exchange(nullptr);
      if (spare && spare->size == size) {
        return spare;
      }
      discard(spare);
    }
    return nullptr;
  }

  static void unmap(void* context) {
    Mapping* mapping = static_cast<Mapping*>(context);
    if (madvise(mapping->start, mapping->size, MADV_DONTNEED)) {
      return discard(mapping);
    }
    for (size_t turn = 0, first = mapping->size; mapping && turn < kSparesOfASize; ++turn) {
      mapping = spares[(first + turn) % kSpares].exchange(mapping);
    }
    discard(mapping);
  }

  static void discard(Mapping* mapping) {
    if (mapping) {
      munmap(mapping->start, mapping->size);
      delete mapping;
    }
  }
};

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

  // The CPU's kernels draw the random numbers.
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

// The priority has a CUDA build's own hooks give way.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CUDAHooks)

}  // namespace at

extern "C" {

// Call this after `import torch`, so that it replaces a CUDA build's own guard.
void register_cards() { c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Cards); }

void reserve_large_blocks_only() { c10::SetCPUAllocator(new Reserving, UINT8_MAX); }

int get_stream() { return static_cast<int>(current_stream); }

void set_stream(int id) { current_stream = id; }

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
