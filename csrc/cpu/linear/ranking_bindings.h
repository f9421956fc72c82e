// The Python functions of the output layer's ranking kernel.
#pragma once

#include <pybind11/pybind11.h>

namespace occ::ranking {

void define_functions(pybind11::module_& module);

}  // namespace occ::ranking
