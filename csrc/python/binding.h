// Turns plain C++ functions into Python ones, through Python's stable ABI alone.
//
// A tensor is read through its public attributes, so one build serves every version of torch.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <new>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "../view.h"

namespace dcp {

// Thrown when a Python exception is already set.
struct PythonError {};

// Owns one reference.
class Object {
 public:
  explicit Object(PyObject* owned) : object(owned) {
    if (!owned) throw PythonError();
  }
  Object(const Object&) = delete;
  ~Object() { Py_XDECREF(object); }
  operator PyObject*() const { return object; }
  PyObject* release() { return std::exchange(object, nullptr); }

 private:
  PyObject* object;
};

// Lets other Python threads run meanwhile.
class WithoutGil {
 public:
  WithoutGil() : state(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state); }

 private:
  PyThreadState* state;
};

void learn_torch();

void convert(PyObject*, View&);
void convert(PyObject*, Index&);
void convert(PyObject*, double&);
inline void convert(PyObject* object, PyObject*& same) { same = object; }

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Requires a type, a dense last dimension and a shape, in which `any` fits every size.
constexpr Index any = -1;
void expect(const char* name, const View&, Type, std::initializer_list<Index> shape);

// Requires the first `count` of an int32 row to lie in `[low, end)`.
void expect_within(const char* name, const std::int32_t* row, Index count, Index low, Index end);

template <class Result, class... Parameters>
PyObject* invoke(Result (*function)(Parameters...), PyObject* const* arguments, Py_ssize_t count) {
  require(count == sizeof...(Parameters), "Wrong number of arguments: rebuild the extension.");
  std::tuple<std::decay_t<Parameters>...> values;
  std::apply([&](auto&... value) { (convert(*arguments++, value), ...); }, values);
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, values);
    return Py_NewRef(Py_None);
  } else {
    return std::apply(function, values);
  }
}

template <auto function>
PyObject* guarded(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return invoke(function, arguments, count);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ConnectionError, error.what());
  }
  return nullptr;
}

#define METHOD(function) \
  { #function, (PyCFunction)(void (*)())guarded<function>, METH_FASTCALL, nullptr }

extern PyMethodDef kernel_methods[], collective_methods[];

}  // namespace dcp
