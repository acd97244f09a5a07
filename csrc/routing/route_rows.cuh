// What the routers that use the tensor cores share.
#pragma once

#include "norm/norm_warp.cuh"
#include "routing/config.h"

namespace pyops {

PYOPS_DEVICE const uint4* vectors_of(const Matrix& matrix, int64_t row) {
  return static_cast<const uint4*>(matrix.data) + row * (matrix.row_stride >> 3);
}

// A warp calls this.
PYOPS_DEVICE void prefetch_token(const RouteParams& p, int64_t token) {
  prefetch_l2_range(vectors_of(p.x, token), 2 * static_cast<int>(p.hidden));
  if (p.norm.num_rows > 0) prefetch_l2_range(vectors_of(p.norm.residual, token), 2 * static_cast<int>(p.hidden));
}

// For the calls that choose_router() gives them.
Status launch_route_split_experts(const RouteParams& p, RouterConfig tile, Stream stream);
Status launch_route_streaming(const RouteParams& p, RouterConfig tile, Stream stream);
Status launch_route_streaming_hopper(const RouteParams& p, RouterConfig tile, Stream stream);
Status launch_route_cluster_hopper(const RouteParams& p, Stream stream);
Status launch_norm_then_route(const RouteParams& p, Stream stream);

}  // namespace pyops
