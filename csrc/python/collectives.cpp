// The shared-memory collectives' Python entry points.
#include "binding.h"

#include <sys/mman.h>

#include <memory>

#include "../collectives/exchange.h"

namespace dcp {
namespace {

constexpr const char* capsule_name = "exchange";
constexpr int max_paired_members = 16;
constexpr Index paired_row_alignment = 16;

struct Unmap {
  Index bytes;
  void operator()(void* memory) const { munmap(memory, bytes); }
};

struct Membership {
  std::unique_ptr<void, Unmap> memory;
  Object on_stall;
  Exchange exchange;
};

Exchange& exchange_of(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, capsule_name);
  if (!pointer) throw PythonError();
  return static_cast<Membership*>(pointer)->exchange;
}

PyObject* exchange_bytes(Index size) { return PyLong_FromLongLong(Exchange::memory_bytes(size)); }

PyObject* open_exchange(Index file, Index size, Index index, double spin_s, PyObject* on_stall) {
  require(size > 1 && 0 <= index && index < size, "An exchange is among two or more members.");
  const Index bytes = Exchange::memory_bytes(size);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
  const auto call_on_stall = [on_stall](double waited_s) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* result = PyObject_CallFunction(on_stall, "d", waited_s);
    Py_XDECREF(result);
    PyGILState_Release(state);
    if (!result) throw PythonError();
  };
  const std::chrono::nanoseconds spin(Index(spin_s * 1e9));
  auto* membership = new Membership{{memory, Unmap{bytes}},
                                    Object(Py_NewRef(on_stall)),
                                    Exchange(memory, size, index, spin, call_on_stall)};
  return PyCapsule_New(membership, capsule_name, [](PyObject* capsule) {
    delete static_cast<Membership*>(PyCapsule_GetPointer(capsule, capsule_name));
  });
}

PyObject* barriers(PyObject* capsule) {
  return PyLong_FromUnsignedLongLong(exchange_of(capsule).barriers());
}

PyObject* late_members(PyObject* capsule) {
  Object late(PyList_New(0));
  for (int member : exchange_of(capsule).late_members())
    if (PyList_Append(late, Object(PyLong_FromLong(member))) < 0) throw PythonError();
  return late.release();
}

// How `x` is cut along `dim`, where member `m` has `sizes[m]`.
Transfer cut(const Exchange& exchange, const View& x, Index dim, PyObject* sizes, const View& out) {
  if (dim < 0) dim += x.dims;
  require(0 <= dim && dim < x.dims, "The tensor has no such dimension.");
  require(x.dense_from(0) && out.dense_from(0), "Collectives take contiguous tensors.");
  require(x.type == out.type && x.item_bytes == out.item_bytes, "out must have the input's type.");
  const Object extents(PySequence_Tuple(sizes));
  require(PyTuple_Size(extents) == exchange.size, "sizes needs one entry a member.");
  Transfer transfer = {x.data, out.data, x.count(0, dim), std::vector<Index>(exchange.size + 1)};
  for (int member = 0; member < exchange.size; member++) {
    Index extent;
    convert(PyTuple_GetItem(extents, member), extent);
    require(extent >= 0, "sizes cannot be negative.");
    transfer.edges[member + 1] =
        transfer.edges[member] + extent * x.count(dim + 1, x.dims) * x.item_bytes;
  }
  return transfer;
}

bool holds(const View& x, Index bytes) { return x.count() * x.item_bytes == bytes; }

Transfer gathering(const Exchange& exchange, const View& x, Index dim, PyObject* sizes,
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

void all_reduce(PyObject* capsule, View x) {
  Exchange& exchange = exchange_of(capsule);
  require(x.type == Type::float32 && x.dense_from(0), "all_reduce takes contiguous float32.");
  WithoutGil unlocked;
  exchange.all_reduce(x.at(), x.count());
}

void all_gather(PyObject* capsule, Index dim, View x, PyObject* sizes, View out) {
  Exchange& exchange = exchange_of(capsule);
  const Transfer transfer = gathering(exchange, x, dim, sizes, out);
  WithoutGil unlocked;
  exchange.all_gather(transfer);
}

void all_gather_pair(PyObject* capsule, Index dim, View first, PyObject* first_sizes,
                     View first_out, View second, PyObject* second_sizes, View second_out) {
  Exchange& exchange = exchange_of(capsule);
  const Transfer one = gathering(exchange, first, dim, first_sizes, first_out);
  const Transfer two = gathering(exchange, second, dim, second_sizes, second_out);
  WithoutGil unlocked;
  if (exchange.size <= max_paired_members && can_be_paired(first, one) &&
      can_be_paired(second, two) && Exchange::fit_one_round(one, two))
    return exchange.all_gather_pair(one, two);
  exchange.all_gather(one);
  exchange.all_gather(two);
}

void all_to_all(PyObject* capsule, Index dim, View x, PyObject* sizes, View out) {
  Exchange& exchange = exchange_of(capsule);
  const Transfer transfer = cut(exchange, x, dim, sizes, out);
  require(holds(x, transfer.rows * transfer.edges.back()) &&
              holds(out, exchange.size * transfer.rows * transfer.width(exchange.index)),
          "The tensors do not have the shapes that sizes gives.");
  WithoutGil unlocked;
  exchange.all_to_all(transfer);
}

}  // namespace

PyMethodDef collective_methods[] = {
    METHOD(exchange_bytes), METHOD(open_exchange),   METHOD(barriers),
    METHOD(late_members),   METHOD(all_reduce),      METHOD(all_gather),
    METHOD(all_to_all),     METHOD(all_gather_pair), {},
};

}  // namespace dcp
