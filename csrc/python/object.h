// Python's objects, held from C++.
#pragma once

#include <Python.h>

#include <memory>
#include <typeinfo>
#include <utility>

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

// A capsule owns a C++ object for Python, and is named after its type.
template <class T>
T* from_capsule(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, typeid(T).name());
  if (!pointer) throw PythonError();
  return static_cast<T*>(pointer);
}

template <class T>
PyObject* to_capsule(std::unique_ptr<T> owned) {
  const auto destroy = [](PyObject* capsule) { delete from_capsule<T>(capsule); };
  Object capsule(PyCapsule_New(owned.get(), typeid(T).name(), destroy));
  owned.release();
  return capsule.release();
}

}  // namespace dcp
