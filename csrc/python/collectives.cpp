// The shared-memory collectives' Python entry points.
#include "binding.h"

#include <sys/mman.h>

#include "../collectives/exchange.h"

namespace dcp {
namespace {

constexpr int max_paired_members = 16;
constexpr Index paired_row_alignment = 16;

struct Unmap {
  Index bytes;
  void operator()(void* memory) const { munmap(memory, bytes); }
};

struct Membership {
  std::unique_ptr<void, Unmap> memory;
  Object on_stall, on_fault;
  Exchange exchange;
};

using Sizes = std::vector<Index>;

// For kernels, which have let go of the GIL.
template <class Argument>
void call_back(PyObject* function, const char* format, Argument argument) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallFunction(function, format, argument);
  Py_XDECREF(result);
  PyGILState_Release(state);
  if (!result) throw PythonError();
}

PyObject* exchange_bytes(Index size) { return PyLong_FromLongLong(Exchange::memory_bytes(size)); }

PyObject* open_exchange(Index file, Index size, Index index, double spin_s, PyObject* on_stall,
                        PyObject* on_fault) {
  require(size > 1 && 0 <= index && index < size, "An exchange is among two or more members.");
  const Index bytes = Exchange::memory_bytes(size);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
  const Exchange::Handlers handlers = {
      [on_stall](double waited_s) { call_back(on_stall, "d", waited_s); },
      [on_fault](const std::string& fault) { call_back(on_fault, "s", fault.c_str()); },
  };
  const std::chrono::nanoseconds spin(Index(spin_s * 1e9));
  return to_capsule(std::unique_ptr<Membership>(
      new Membership{{memory, Unmap{bytes}},
                     Object(Py_NewRef(on_stall)),
                     Object(Py_NewRef(on_fault)),
                     Exchange(memory, size, index, spin, handlers)}));
}

PyObject* leave(Membership* member) {
  member->exchange.leave();
  return Py_NewRef(Py_None);
}

PyObject* barriers(Membership* member) {
  return PyLong_FromUnsignedLongLong(member->exchange.barriers());
}

PyObject* late_members(Membership* member) {
  Object late(PyList_New(0));
  for (int other : member->exchange.late_members())
    if (PyList_Append(late, Object(PyLong_FromLong(other))) < 0) throw PythonError();
  return late.release();
}

// How `x` is cut along `dim`, where member `m` has `sizes[m]`, or with no sizes all that `x` has.
Transfer cut(const Exchange& exchange, const View& x, Index dim, const Sizes& sizes,
             const View& out) {
  if (dim < 0) dim += x.dims;
  require(0 <= dim && dim < x.dims, "The tensor has no such dimension.");
  require(x.dense_from(0) && out.dense_from(0), "Collectives take contiguous tensors.");
  require(x.type == out.type && x.item_bytes == out.item_bytes, "out must have the input's type.");
  require(sizes.empty() || int(sizes.size()) == exchange.size,
          "sizes needs one entry a member.");
  Transfer transfer = {x.data, out.data, x.count(0, dim), std::vector<Index>(exchange.size + 1)};
  for (int member = 0; member < exchange.size; member++) {
    const Index size = sizes.empty() ? x.shape[dim] : sizes[member];
    require(size >= 0, "sizes cannot be negative.");
    transfer.edges[member + 1] =
        transfer.edges[member] + size * x.count(dim + 1, x.dims) * x.item_bytes;
  }
  return transfer;
}

bool holds(const View& x, Index bytes) { return x.count() * x.item_bytes == bytes; }

Transfer gathering(const Exchange& exchange, const View& x, Index dim, const Sizes& sizes,
                   const View& out) {
  Transfer transfer = cut(exchange, x, dim, sizes, out);
  require(holds(x, transfer.rows * transfer.width(exchange.index)) &&
              holds(out, transfer.rows * transfer.edges.back()),
          "The tensors do not have the shapes that sizes gives.");
  return transfer;
}

// Depends on nothing that differs between members, so they all decide alike.
bool can_be_paired(const View& x, const Transfer& transfer) {
  const auto aligned = [](Index edge) { return edge % paired_row_alignment == 0; };
  return x.type != Type::other && x.type != Type::int32 &&
         std::all_of(transfer.edges.begin(), transfer.edges.end(), aligned);
}

void all_reduce(Membership* member, View x) {
  Exchange& exchange = member->exchange;
  require(x.type == Type::float32 && x.dense_from(0), "all_reduce takes contiguous float32.");
  exchange.all_reduce(x.at(), x.count());
}

void all_gather(Membership* member, Index dim, View x, const Sizes& sizes, View out) {
  Exchange& exchange = member->exchange;
  const Transfer transfer = gathering(exchange, x, dim, sizes, out);
  exchange.all_gather(transfer);
}

void all_gather_pair(Membership* member, Index dim, View first, const Sizes& first_sizes,
                     View first_out, View second, const Sizes& second_sizes, View second_out) {
  Exchange& exchange = member->exchange;
  const Transfer one = gathering(exchange, first, dim, first_sizes, first_out);
  const Transfer two = gathering(exchange, second, dim, second_sizes, second_out);
  if (exchange.size <= max_paired_members && can_be_paired(first, one) &&
      can_be_paired(second, two) && Exchange::fit_one_round(one, two))
    return exchange.all_gather_pair(one, two);
  exchange.all_gather(one);
  exchange.all_gather(two);
}

void all_to_all(Membership* member, Index dim, View x, const Sizes& sizes, View out) {
  Exchange& exchange = member->exchange;
  const Transfer transfer = cut(exchange, x, dim, sizes, out);
  require(holds(x, transfer.rows * transfer.edges.back()) &&
              holds(out, exchange.size * transfer.rows * transfer.width(exchange.index)),
          "The tensors do not have the shapes that sizes gives.");
  exchange.all_to_all(transfer);
}

}  // namespace

PyMethodDef collective_methods[] = {
    METHOD(exchange_bytes), METHOD(open_exchange), METHOD(leave),      METHOD(barriers),
    METHOD(late_members),   KERNEL(all_reduce),    KERNEL(all_gather), KERNEL(all_gather_pair),
    KERNEL(all_to_all),     {},
};

}  // namespace dcp
