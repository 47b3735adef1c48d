// Lets pybind11 read plain structs from Python tuples. It registers no type, so extensions can't
// collide.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "samebits/types.h"

namespace samebits {

// A device address, passed as an int. It becomes whichever pointer the field is.
struct Address {
  uintptr_t value;
  template <typename T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

// Reads a Value from the Python form of Source.
template <typename Value, typename Source>
struct ScalarCaster {
  PYBIND11_TYPE_CASTER(Value, pybind11::detail::const_name("int"));

  bool load(pybind11::handle source, bool convert) {
    pybind11::detail::make_caster<Source> caster;
    if (!caster.load(source, convert)) return false;
    value = Value{static_cast<Source>(caster)};
    return true;
  }
};

template <typename Struct, typename... Fields>
struct StructCaster {
  PYBIND11_TYPE_CASTER(Struct, pybind11::detail::const_name("tuple"));

  bool load(pybind11::handle source, bool convert) {
    using Tuple = std::tuple<Fields...>;
    pybind11::detail::make_caster<Tuple> caster;
    if (!caster.load(source, convert)) return false;
    value = std::apply([](auto... fields) { return Struct{fields...}; },
                       pybind11::detail::cast_op<Tuple>(std::move(caster)));
    return true;
  }
};

}  // namespace samebits

// Lists a struct's field types in order, with Address for each pointer.
#define SAMEBITS_STRUCT(Struct, ...) \
  template <>                        \
  struct pybind11::detail::type_caster<Struct> : samebits::StructCaster<Struct, __VA_ARGS__> {}

// Reads an `enum class : int` from an int.
#define SAMEBITS_ENUM(Enum) \
  template <>               \
  struct pybind11::detail::type_caster<Enum> : samebits::ScalarCaster<Enum, int> {}

template <>
struct pybind11::detail::type_caster<samebits::Address>
    : samebits::ScalarCaster<samebits::Address, uintptr_t> {};

SAMEBITS_ENUM(samebits::Dtype);
SAMEBITS_STRUCT(samebits::Stream, int, samebits::Address);
SAMEBITS_STRUCT(samebits::Rows, samebits::Address, samebits::Dtype, int64_t, int64_t, int64_t,
                int64_t, int64_t, int64_t, int64_t);
