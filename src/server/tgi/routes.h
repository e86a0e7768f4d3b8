// The routes of Hugging Face's Text Generation Inference.
#pragma once

#include <vector>

#include "server/route.h"
#include "server/service.h"

namespace warploom::tgi {

std::vector<Route> routes(Service& service);

}  // namespace warploom::tgi
