// Checked access to NumPy arrays, for the bindings.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>

#include "kernels.h"

namespace py = pybind11;

namespace fastrec {

using Array = py::array;
using Optional = std::optional<py::array>;
using Shape = std::initializer_list<Index>;

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

template <class T>
const T* checked(const Array& array, const char* name, bool fits) {
  if (!py::isinstance<py::array_t<T, py::array::c_style>>(array))
    throw py::type_error(std::string(name) + " must be a contiguous array of " +
                         std::string(py::str(py::dtype::of<T>())));
  if (!fits) throw py::value_error(std::string(name) + " has the wrong shape");
  return static_cast<const T*>(array.data());
}

template <class T>
const T* input(const Array& array, const char* name, Shape shape) {
  return checked<T>(
      array, name,
      std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()));
}

template <class T>
T* output(Array array, const char* name, Shape shape) {
  input<T>(array, name, shape);
  return static_cast<T*>(array.mutable_data());
}

template <class T>
const T* optional_input(const Optional& array, const char* name, Shape shape) {
  return array ? input<T>(*array, name, shape) : nullptr;
}

inline float* optional_output(const Optional& array, const char* name, Shape shape) {
  return array ? output<float>(*array, name, shape) : nullptr;
}

inline bool inside(const Index* indices, Index count, Index size) {
  return std::all_of(indices, indices + count, [&](Index i) { return i >= 0 && i < size; });
}

inline const Index* checked_offsets(const Array& offsets, Index events) {
  const Index count = offsets.size();
  const Index* data = input<Index>(offsets, "offsets", {count});
  require(
      count > 0 && data[0] == 0 && data[count - 1] == events && std::is_sorted(data, data + count),
      "offsets must rise from 0 to the number of events");
  return data;
}

void bind_batches(py::module_& module);
void bind_encoders(py::class_<Kernels>& kernels);
void bind_intents(py::class_<Kernels>& kernels);

}  // namespace fastrec
