// The GIL, in threads that may outlive the interpreter. Before Python 3.14, a daemon thread that asks for it then is
// ended by unwinding its stack, which aborts the process inside a destructor. Here it waits for the end instead.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace sonnx {

// `call` is of Python's C API, so it throws nothing else.
template <class Call> auto unless_finalized(const Call& call) noexcept {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

class WithGil {
 public:
  WithGil() : state_(unless_finalized([] { return PyGILState_Ensure(); })) {}
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    unless_finalized([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

}  // namespace sonnx
