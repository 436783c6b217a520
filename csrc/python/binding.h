// Turns plain C++ functions into Python ones, through Python's stable ABI alone.
//
// A tensor is read through its public attributes, so one build serves every version of torch.
#pragma once

#include "tape.h"  // first, as Python.h must be

#include <initializer_list>
#include <new>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "../view.h"

namespace dcp {

void learn_torch();
PyObject* torch_dtype(Type);  // None for `other`

void convert(PyObject*, View&);
void convert(PyObject*, Index&);
void convert(PyObject*, double&);
void convert(PyObject*, std::vector<Index>&);
inline void convert(PyObject* object, PyObject*& same) { same = object; }

template <class T>
void convert(PyObject* capsule, T*& owned) {
  owned = from_capsule<T>(capsule);
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Requires a type, a dense last dimension and a shape, in which `any` fits every size.
constexpr Index any = -1;
void expect(const char* name, const View&, Type, std::initializer_list<Index> shape);

// Requires the first `count` of an int32 row to lie in `[low, end)`.
void expect_within(const char* name, const std::int32_t* row, Index count, Index low, Index end);

template <class Result, class... Parameters>
auto converted(Result (*)(Parameters...), PyObject* const* arguments, Py_ssize_t count) {
  require(count == sizeof...(Parameters), "Wrong number of arguments: rebuild the extension.");
  std::tuple<std::decay_t<Parameters>...> values;
  std::apply([&](auto&... value) { (convert(*arguments++, value), ...); }, values);
  return values;
}

// A *method* may use Python's objects, and returns one.
template <auto function>
PyObject* call_method(PyObject* const* arguments, Py_ssize_t count) {
  return std::apply(function, converted(function, arguments, count));
}

// A *kernel* uses none, so it runs without the GIL and can go on a tape.
template <auto function>
PyObject* call_kernel(PyObject* const* arguments, Py_ssize_t count) {
  const auto call = [values = converted(function, arguments, count)] {
    std::apply(function, values);
  };
  if (Tape::recording) Tape::recording->append(call, arguments, count);
  {
    WithoutGil unlocked;
    call();
  }
  return Py_NewRef(Py_None);
}

template <auto call>
PyObject* guarded(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return call(arguments, count);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

#define ENTRY(function, call) \
  { #function, (PyCFunction)(void (*)())guarded<call<function>>, METH_FASTCALL, nullptr }
#define METHOD(function) ENTRY(function, call_method)
#define KERNEL(function) ENTRY(function, call_kernel)

extern PyMethodDef kernel_methods[], collective_methods[], tape_methods[];

}  // namespace dcp
