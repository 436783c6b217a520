// The module `orchestrator.engine._native`, and how its arguments are read.
#include "binding.h"

#include <string>

namespace dcp {
namespace {

struct Format {
  const char* name;
  Type type;
  Index item_bytes;
  PyObject* dtype;
};

Format formats[] = {
    {"float32", Type::float32, 4, nullptr},     {"int32", Type::int32, 4, nullptr},
    {"bfloat16", Type::bfloat16, 2, nullptr},   {"float16", Type::float16, 2, nullptr},
    {"float8_e4m3fn", Type::float8, 1, nullptr}, {"int16", Type::int16, 2, nullptr},
};

// Looked up once, and kept for the life of the process.
PyObject *data_ptr_method, *stride_method, *shape_name, *dtype_name, *is_cpu_name;

Index to_index(PyObject* object) {
  Index value;
  convert(object, value);
  return value;
}

void read_format(PyObject* dtype, View& view) {
  for (const Format& format : formats)
    if (format.dtype == dtype) {
      view.type = format.type;
      view.item_bytes = format.item_bytes;
      return;
    }
  view.item_bytes = to_index(Object(PyObject_GetAttrString(dtype, "itemsize")));
}

std::string describe(Type type, const Index* shape, int dims) {
  std::string text = "another type";
  for (const Format& format : formats)
    if (format.type == type) text = format.name;
  text += " [";
  for (int dim = 0; dim < dims; dim++)
    text += (dim ? ", " : "") + (shape[dim] == any ? "any" : std::to_string(shape[dim]));
  return text + "]";
}

}  // namespace

void learn_torch() {
  const Object torch(PyImport_ImportModule("torch"));
  const Object tensor(PyObject_GetAttrString(torch, "Tensor"));
  for (Format& format : formats)
    format.dtype = Object(PyObject_GetAttrString(torch, format.name)).release();
  data_ptr_method = Object(PyObject_GetAttrString(tensor, "data_ptr")).release();
  stride_method = Object(PyObject_GetAttrString(tensor, "stride")).release();
  shape_name = Object(PyUnicode_InternFromString("shape")).release();
  dtype_name = Object(PyUnicode_InternFromString("dtype")).release();
  is_cpu_name = Object(PyUnicode_InternFromString("is_cpu")).release();
}

PyObject* torch_dtype(Type type) {
  for (const Format& format : formats)
    if (format.type == type) return Py_NewRef(format.dtype);
  return Py_NewRef(Py_None);
}

void convert(PyObject* tensor, View& view) {
  if (tensor == Py_None) return;
  require(Object(PyObject_GetAttr(tensor, is_cpu_name)) == Py_True, "A tensor is not on the CPU.");
  const Object shape(PyObject_GetAttr(tensor, shape_name));
  const Object stride(PyObject_CallFunctionObjArgs(stride_method, tensor, nullptr));
  view.dims = PyTuple_Size(shape);
  require(view.dims > 0 && view.dims <= View::max_dims, "A tensor needs 1 to 6 dimensions.");
  for (int dim = 0; dim < view.dims; dim++) {
    view.shape[dim] = to_index(PyTuple_GetItem(shape, dim));
    view.stride[dim] = to_index(PyTuple_GetItem(stride, dim));
  }
  read_format(Object(PyObject_GetAttr(tensor, dtype_name)), view);
  const Object address(PyObject_CallFunctionObjArgs(data_ptr_method, tensor, nullptr));
  view.data = static_cast<char*>(PyLong_AsVoidPtr(address));
}

void convert(PyObject* object, Index& value) {
  value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
}

void convert(PyObject* object, double& value) {
  value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
}

void convert(PyObject* sequence, std::vector<Index>& values) {
  if (sequence == Py_None) return;
  const Object items(PySequence_Tuple(sequence));
  values.resize(PyTuple_Size(items));
  for (std::size_t i = 0; i < values.size(); i++) convert(PyTuple_GetItem(items, i), values[i]);
}

void expect(const char* name, const View& view, Type type, std::initializer_list<Index> shape) {
  const auto fits = [](Index wanted, Index size) { return wanted == any || wanted == size; };
  if (view.type != type || view.dims != int(shape.size()) ||
      !std::equal(shape.begin(), shape.end(), view.shape, fits))
    throw std::invalid_argument(std::string(name) + " must be " +
                                describe(type, shape.begin(), shape.size()) + ", not " +
                                describe(view.type, view.shape, view.dims) + ".");
  if (!view.dense_from(view.dims - 1))
    throw std::invalid_argument(std::string(name) + " must be dense in its last dimension.");
}

void expect_within(const char* name, const std::int32_t* row, Index count, Index low, Index end) {
  for (Index i = 0; i < count; i++)
    if (row[i] < low || row[i] >= end)
      throw std::invalid_argument(std::string(name) + " holds " + std::to_string(row[i]) +
                                  ", and its range ends before " + std::to_string(end) + ".");
}

}  // namespace dcp

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1};
  try {
    dcp::learn_torch();
    dcp::Object module(PyModule_Create(&definition));
    for (PyMethodDef* methods : {dcp::kernel_methods, dcp::collective_methods, dcp::tape_methods})
      if (PyModule_AddFunctions(module, methods) < 0) return nullptr;
    return module.release();
  } catch (const dcp::PythonError&) {
    return nullptr;
  }
}
