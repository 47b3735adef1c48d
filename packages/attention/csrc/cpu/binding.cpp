// `_cpu.kernels`: `(attend, differentiate)` for each vector width of this CPU, the widest first.
// Threads take whole tasks, so their number changes no bit.
#include <array>
#include <atomic>
#include <cfenv>
#include <new>

#include "attention.h"
#include "samebits/launcher.h"

using namespace samebits::attention::cpu;
namespace py = pybind11;

SAMEBITS_FIELDS(Strided, data, batch_stride, row_stride, head_stride);
SAMEBITS_FIELDS(Problem, q, k, v, lse, dtype, query_rows, heads, kv_heads, head_size, causal,
                window, inner_scale, outer_scale, threads);
SAMEBITS_FIELDS(Pages, table, dtype, stride, count, size);
SAMEBITS_FIELDS(Forward, problem, result, sinks, pages);
SAMEBITS_FIELDS(Backward, problem, upstream, delta, scale, grad_q, grad_k, grad_v);

namespace {

constexpr int64_t kLeastParallelWork = 1 << 14;  // channels of keys that are read

template <typename Call>
void run(void (*kernel)(const Call&, const Task&), const Call& call,
         const std::vector<Sequence>& sequences) {
  const Problem& p = call.problem;
  std::vector<Task> tasks;
  int64_t work = 0;
  for (const Sequence& sequence : sequences) {
    const int64_t rows =
        std::is_same_v<Call, Forward> ? sequence.queries * p.heads / p.kv_heads : 1;
    for (int head = 0; head < p.kv_heads; ++head) {
      for (int64_t row = 0; row < rows; row += kTile) tasks.push_back({&sequence, head, row});
    }
    work += sequence.queries * sequence.keys * p.kv_heads * p.head_size;
  }
  std::atomic<bool> out_of_memory = false;
  [[maybe_unused]] const bool parallel = tasks.size() > 1 && work >= kLeastParallelWork;
#pragma omp parallel num_threads(p.threads) if (parallel)
  {
    // torch.set_flush_denormal reaches only some threads, so each sets IEEE 754's defaults.
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
#pragma omp for schedule(dynamic) nowait
    for (size_t at = 0; at < tasks.size(); ++at) {
      try {
        kernel(call, tasks[at]);
      } catch (const std::bad_alloc&) {  // no exception may leave a thread
        out_of_memory = true;
      }
    }
    std::fesetenv(&callers);
  }
  if (out_of_memory) throw std::bad_alloc();
}

template <typename Call>
py::cpp_function bound(void (*kernel)(const Call&, const Task&)) {
  return py::cpp_function([=](py::dict fields, const std::vector<std::array<int64_t, 7>>& listed) {
    samebits::binding::Reader reader;
    samebits::binding::Fields<Call> call{};
    call.read_from_python(reader, fields);
    std::vector<Sequence> sequences;
    for (const auto& x : listed) sequences.push_back({x[0], x[1], x[2], x[3], x[4], x[5], x[6]});
    const py::gil_scoped_release release;
    run<Call>(kernel, call, sequences);
  });
}

template <int kLanes>
py::tuple kernels() {
  return py::make_tuple(bound(&attend<kLanes>), bound(&differentiate<kLanes>));
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::list widths;
#ifdef WITH_AVX
  if (__builtin_cpu_supports("avx512f")) widths.append(kernels<16>());
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) widths.append(kernels<8>());
#endif
  widths.append(kernels<4>());
  module.attr("kernels") = widths;
}
