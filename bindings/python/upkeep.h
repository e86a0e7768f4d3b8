#pragma once

#include <nanobind/nanobind.h>

#include "errors.h"

// The part of an engine that owns it, sleeps, and changes its weights and adapters.
struct Upkeep {
  Owned<warploom_engine, warploom_engine_close> engine;
};

void bind_upkeep(nanobind::module_& module);
