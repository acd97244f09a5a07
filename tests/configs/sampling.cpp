#include "sampling/config.h"

using namespace pyops;

constexpr Gpu kH100{132, true}, kA100{108, false};

// The largest cluster that leaves the rows in one wave.
static_assert(choose_draw_cluster(1, kH100) == 8 && choose_draw_cluster(33, kH100) == 8);
static_assert(choose_draw_cluster(34, kH100) == 4 && choose_draw_cluster(66, kH100) == 4);
static_assert(choose_draw_cluster(67, kH100) == 2 && choose_draw_cluster(132, kH100) == 2);
static_assert(choose_draw_cluster(133, kH100) == 1 && choose_draw_cluster(1 << 29, kH100) == 1);

static_assert(choose_draw_cluster(1, kA100) == 1);
