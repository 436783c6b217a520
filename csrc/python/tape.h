// Native calls, recorded with their arguments to be made again without Python in between.
#pragma once

#include <functional>
#include <vector>

#include "object.h"

namespace dcp {

class Tape {
 public:
  // The tape that this thread's calls go on, if any.
  static thread_local Tape* recording;

  // `arguments` are the objects whose memory `call` borrows.
  void append(std::function<void()> call, PyObject* const* arguments, Py_ssize_t count);
  void play() const;

 private:
  std::vector<std::function<void()>> calls;
  Object borrowed{PyList_New(0)};
};

}  // namespace dcp
