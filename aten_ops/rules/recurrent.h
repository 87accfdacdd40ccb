#pragma once

// The rules of this family are the graph's own functions.

#include "aten_ops/rule.h"
#include "runtime/graph/recurrence.h"
