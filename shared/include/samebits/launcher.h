// Exposes a kernel's launcher to Python, where samebits.core.cuda.launch calls it.
//
// Arguments and struct fields cross by name, as dicts. A pointer crosses as a tensor, and None is a
// null pointer or a struct of zeros. No type is registered with pybind11, so extensions can't
// collide.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <tuple>
#include <vector>

#include "samebits/types.h"

namespace samebits {
namespace binding {

namespace py = pybind11;

// Interned, so that a dict finds them by address. They live as long as the process.
using Names = std::vector<py::handle>;

inline Names split_names(std::string list) {
  std::replace(list.begin(), list.end(), ',', ' ');
  std::istringstream words(list);
  Names names;
  for (std::string word; words >> word;) names.push_back(PyUnicode_InternFromString(word.c_str()));
  return names;
}

// SAMEBITS_FIELDS specialises this.
template <typename Struct>
struct Fields;

// What is wrong with a value. `path` grows on the way out, to "activate.options.alpha".
struct BadValue {
  std::string path, problem;
};

// A pointer among a launcher's arguments, and the tensor that it came from.
struct Pointer {
  char* field;
  py::handle tensor;
};

class Reader {
 public:
  std::vector<Pointer> pointers;

  template <typename... Values>
  void read_fields(py::handle source, const Names& names, Values&... values) {
    if (!PyDict_Check(source.ptr())) throw BadValue{"", "must be a dict, got " + repr(source)};
    if (static_cast<size_t>(PyDict_Size(source.ptr())) != names.size()) mismatch(source, names);
    const py::handle* name = names.data();
    (read_field(source, names, *name++, values), ...);
  }

 private:
  template <typename Value>
  void read_field(py::handle source, const Names& names, py::handle name, Value& value) {
    PyObject* item = PyDict_GetItem(source.ptr(), name.ptr());
    if (item == nullptr) mismatch(source, names);
    try {
      read(item, value);
    } catch (BadValue& error) {
      error.path = "." + name.cast<std::string>() + error.path;
      throw;
    }
  }

  template <typename Value>
  void read(py::handle source, Value& value) {
    if constexpr (std::is_pointer_v<Value>) {
      if (source.is_none()) return;
      value = static_cast<Value>(address_of(source));
      pointers.push_back({reinterpret_cast<char*>(&value), source});
    } else if constexpr (std::is_enum_v<Value>) {
      value = static_cast<Value>(number<int>(source));
    } else if constexpr (std::is_arithmetic_v<Value>) {
      value = number<Value>(source);
    } else if constexpr (std::is_array_v<Value>) {
      constexpr Py_ssize_t kSize = std::extent_v<Value>;
      if (!PyTuple_Check(source.ptr()) || PyTuple_Size(source.ptr()) != kSize) {
        throw BadValue{"", "must be a tuple of " + std::to_string(kSize)};
      }
      for (Py_ssize_t i = 0; i < kSize; ++i) read(PyTuple_GetItem(source.ptr(), i), value[i]);
    } else if (!source.is_none()) {
      Fields<Value> fields{};
      const size_t first = pointers.size();
      fields.read_from_python(*this, source);
      value = fields;
      for (size_t i = first; i < pointers.size(); ++i) {  // they have moved with the struct
        const auto offset = pointers[i].field - reinterpret_cast<char*>(&fields);
        pointers[i].field = reinterpret_cast<char*>(&value) + offset;
      }
    }
  }

  template <typename Number>
  static Number number(py::handle source) {
    py::detail::make_caster<Number> caster;
    if (caster.load(source, /*convert=*/std::is_floating_point_v<Number>)) return caster;
    throw BadValue{"", "must fit a C++ " + py::type_id<Number>() + ", got " + repr(source)};
  }

  static void* address_of(py::handle tensor) {
    static PyObject* const method = PyUnicode_InternFromString("data_ptr");
    const auto address =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method));
    if (address) return PyLong_AsVoidPtr(address.ptr());
    const py::error_already_set error;
    throw BadValue{"", std::string("must be a tensor or None (") + error.what() + ")"};
  }

  [[noreturn]] static void mismatch(py::handle source, const Names& names) {
    py::list missing, unknown(source.attr("keys")());
    for (py::handle name : names) {
      if (source.contains(name)) {
        unknown.attr("remove")(name);
      } else {
        missing.append(name);
      }
    }
    const std::string lacks = missing.empty() ? "" : "lacks " + repr(missing);
    const std::string adds = unknown.empty() ? "" : "has the unknown " + repr(unknown);
    throw BadValue{"", lacks + (lacks.empty() || adds.empty() ? "" : " and ") + adds};
  }

  static std::string repr(py::handle value) { return py::repr(value); }
};

// For each pointer: which of a later call's addresses it takes, and a byte offset from there.
using Sources = std::vector<std::pair<size_t, int64_t>>;

template <typename Result, typename... Parameters>
struct Launcher {
  static constexpr size_t kNamed = sizeof...(Parameters) - 1;
  using Arguments = std::tuple<std::decay_t<Parameters>...>;
  static_assert(std::is_same_v<std::tuple_element_t<kNamed, Arguments>, Stream>,
                "a launcher's last parameter is its stream");

  Result (*function)(Parameters...);
  std::string name;
  Names names;

  // Launches. For the fast path, it appends `(tensors, relauncher)` to a list in `recording`.
  Result operator()(py::handle named, int device, uintptr_t stream, py::handle recording) const {
    Arguments arguments{};
    Reader reader;
    try {
      read(reader, named, arguments, std::make_index_sequence<kNamed>{});
    } catch (const BadValue& error) {
      throw py::type_error("samebits: " + name + error.path + " " + error.problem);
    }
    std::get<kNamed>(arguments) = {device, reinterpret_cast<void*>(stream)};
    if (!recording.is_none()) recording.attr("append")(record(arguments, reader.pointers));
    return std::apply(function, arguments);
  }

  template <size_t... I>
  void read(Reader& reader, py::handle named, Arguments& out, std::index_sequence<I...>) const {
    reader.read_fields(named, names, std::get<I>(out)...);
  }

  // `relauncher(sources)` returns `relaunch(addresses, stream)`, which repeats this launch on other
  // memory and converts nothing else.
  py::tuple record(const Arguments& arguments, const std::vector<Pointer>& pointers) const {
    py::list tensors;
    std::vector<ptrdiff_t> fields;
    for (const Pointer& pointer : pointers) {
      tensors.append(pointer.tensor);
      fields.push_back(pointer.field - reinterpret_cast<const char*>(&arguments));
    }
    const auto relauncher = [function = function, arguments, fields](const Sources& sources) {
      return py::cpp_function([=](const std::vector<uintptr_t>& addresses, uintptr_t stream) {
        Arguments moved = arguments;
        for (size_t i = 0; i < fields.size(); ++i) {
          const uintptr_t address = addresses.at(sources.at(i).first) + sources[i].second;
          std::memcpy(reinterpret_cast<char*>(&moved) + fields[i], &address, sizeof(address));
        }
        std::get<kNamed>(moved).handle = reinterpret_cast<void*>(stream);
        std::apply(function, moved);
      });
    };
    return py::make_tuple(tensors, py::cpp_function(relauncher));
  }
};

}  // namespace binding

// Adds a launcher to a module. `names` lists its parameters before the stream, as "gate, up".
// A lambda is passed as `+[](...) {...}`. A result must not depend on the tensors' values.
template <typename Result, typename... Parameters>
void def_launcher(pybind11::module_& module, const char* name, Result (*function)(Parameters...),
                  const char* names) {
  binding::Launcher<Result, Parameters...> launcher{function, name, binding::split_names(names)};
  if (launcher.names.size() != launcher.kNamed) {
    throw std::logic_error(launcher.name + " must name each parameter before its stream");
  }
  module.def(name, std::move(launcher));
}

}  // namespace samebits

// Lists a struct's fields by name, in any order. It fails to compile if one is left out.
#define SAMEBITS_FIELDS(Struct, ...)                                      \
  template <>                                                             \
  struct samebits::binding::Fields<Struct> : Struct {                     \
    void read_from_python(Reader& the_reader, py::handle the_source) {    \
      static const Names the_names = split_names(#__VA_ARGS__);           \
      the_reader.read_fields(the_source, the_names, __VA_ARGS__);         \
    }                                                                     \
    void count_fields() { [[maybe_unused]] auto& [__VA_ARGS__] = *this; } \
  }

SAMEBITS_FIELDS(samebits::Rows, data, dtype, count, width, inner, middle, inner_stride,
                middle_stride, outer_stride);
