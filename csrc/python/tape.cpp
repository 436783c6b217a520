#include "binding.h"

namespace dcp {

thread_local Tape* Tape::recording = nullptr;

void Tape::append(std::function<void()> call, PyObject* const* arguments, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; i++)
    if (PyList_Append(borrowed, arguments[i]) < 0) throw PythonError();
  calls.push_back(std::move(call));
}

void Tape::play() const {
  for (const auto& call : calls) call();
}

namespace {

// Calls `function`, and returns its result and the tape of the native calls that it made.
PyObject* record(PyObject* function) {
  require(!Tape::recording, "A tape is already being recorded.");
  auto tape = std::make_unique<Tape>();
  Tape::recording = tape.get();
  PyObject* result = PyObject_CallNoArgs(function);
  Tape::recording = nullptr;
  const Object owned(result), capsule(to_capsule(std::move(tape)));
  return PyTuple_Pack(2, result, static_cast<PyObject*>(capsule));
}

void play(const Tape* tape) { tape->play(); }

}  // namespace

PyMethodDef tape_methods[] = {METHOD(record), KERNEL(play), {}};

}  // namespace dcp
