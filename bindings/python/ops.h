#pragma once

#include <nanobind/nanobind.h>

// Adds `op`, on which warploom.ops is written.
void bind_ops(nanobind::module_& module);
