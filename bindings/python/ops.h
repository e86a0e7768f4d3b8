#pragma once

#include <nanobind/nanobind.h>

// Adds what warploom.ops and warploom.memory are written on.
void bind_ops(nanobind::module_& module);
