#pragma once

#include <cstdint>

// The part of the DLPack 1.x binary interface that reading a tensor needs.
namespace gradkeel::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr int32_t kDeviceCpu = 1;
inline constexpr int32_t kDeviceCuda = 2;
inline constexpr uint8_t kCodeInt = 0;
inline constexpr uint8_t kCodeUint = 1;
inline constexpr uint8_t kCodeFloat = 2;
inline constexpr uint8_t kCodeBfloat = 4;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* previous_api;
  void* allocate;
  void* export_owned;
  void* import_owned;
  // Returns 0, or -1 with a Python exception set. The result borrows from the object.
  int (*export_borrowed)(void* py_object, Tensor* out);
};

}  // namespace gradkeel::dlpack
