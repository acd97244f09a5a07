// What the families' config.h share. Each has a constexpr function from a call's sizes and a Gpu to a small struct that
// names the kernels, so tests/configs checks the choices with static_assert, and no GPU.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <string_view>

namespace pyops {

template <typename T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

struct Gpu {
  int num_sms;
  bool is_hopper;  // and its own kernels are compiled, and not turned off
};

// Kernels of a few microseconds overlap their neighbours in a decode step. These SMs saturate memory, and on the rest
// a router's blocks, which need whole SMs, can wait for their turn.
constexpr int sms_of_short_kernel(Gpu gpu) { return gpu.num_sms - gpu.num_sms / 11; }

inline bool is_switched_on(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting && std::string_view(setting) == "1";
}

// With PYOPS_PRINT_CONFIGS=1, writes the parts as one line to standard error, unless it has written that line before.
template <typename... Parts>
void print_config(const Parts&... parts) {
  static const bool is_on = is_switched_on("PYOPS_PRINT_CONFIGS");
  if (!is_on) [[likely]]
    return;
  static std::mutex mutex;
  static std::set<std::string> printed;
  std::ostringstream line;
  (line << ... << parts);
  const std::lock_guard lock(mutex);
  if (printed.insert(line.str()).second) std::fprintf(stderr, "pyops: %s\n", line.str().c_str());
}

}  // namespace pyops
