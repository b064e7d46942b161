// Compiled once for each instruction set. Keep standard-library templates out: see core/inline.h.
#include "cpu/kernels.h"

#include "core/scalar.h"
#include "cpu/accumulators.h"
#include "cpu/blocks.h"
#include "cpu/muon.h"
#include "cpu/storage.h"
#include "cpu/updater.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {
namespace {

// Feeds the elements from `at` on to an accumulator that has had those before.
template <class Stored, class Accumulator>
__attribute__((noinline)) auto accumulate(const Accumulator& so_far, const Stored* data, int64_t at,
                                          int64_t size) {
  using T = Arithmetic<Stored>;
  constexpr int64_t lanes = Vec<T>::kLanes, line = 64 / sizeof(T);
  Accumulator accumulator = so_far;
  const int64_t whole = size - size % line;
  // Stretches end at the same places with and without an update, so the sums have the same bits.
  if (at % kStretch<T> == 0 || at == whole) accumulator.end_stretch();
  while (at < whole) {
    const int64_t end = smaller(at - at % kStretch<T> + kStretch<T>, whole);
    for (; at < end; at += line) {
      prefetch_ahead<4, 64>(data + at);
#pragma GCC unroll 4
      for (int64_t lane = 0; lane < line; lane += lanes) accumulator.add(load(data + at + lane));
    }
    accumulator.end_stretch();
  }
  for (; at < size; at += lanes) {
    const int64_t count = smaller(lanes, size - at);
    accumulator.add_tail(load(Tail<Stored, lanes>(data + at, count).values), count);
    accumulator.end_stretch();
  }
  return accumulator.result();
}

// The elements that an update's loop also sums.
struct Shared {
  const void* data;
  int64_t size;  // whole blocks, and no more than the update has
};

template <class T, class Accumulator>
GK_INLINE void add_block(Accumulator& accumulator, DType dtype, const void* data, int64_t at,
                         Log log) {
#pragma GCC unroll 2
  for (int offset = 0; offset < kBlockSize; offset += kGroupSize<T>) {
    const auto group = Group<T>::load_as(dtype, data, at + offset);
    group.each([&](int, Vec<T> x) GK_LAMBDA { accumulator.add(x, log); });
  }
}

// Only the loops of a monitored step add up their changes.
template <class T, class Accumulator>
constexpr bool kIsWatched = !std::is_same_v<Accumulator, MagnitudeAccumulator<T>>;

template <class T, bool is_watched>
using Watch = std::conditional_t<is_watched, ChangeAccumulator<T>, Unwatched>;

template <class Seen>
GK_INLINE void report(Seen watch, const UpdateSpan& span) {
  if constexpr (!std::is_same_v<Seen, Unwatched>) {
    watch.end_stretch();
    span.changes->merge(watch.result());
  }
}

template <class T, bool is_watched>
__attribute__((noinline)) void update_any_block(const UpdateSpan& span, int64_t at) {
  Watch<T, is_watched> watch;
  Updater<T>(span, span.arrays->formats()).block(at, false, watch);
  report(watch, span);
}

// Updates whole blocks from `at` on, and sums the shared elements alongside. It returns at a block
// that is not ordinary, having only summed it: a call in this loop would cost it its registers.
template <class T, class Accumulator>
GK_INLINE int64_t update_ordinary_blocks(Formats formats, const UpdateSpan& span, int64_t at,
                                         Shared shared, Accumulator& so_far) {
  const Updater<T> updater(span, formats);
  const Range range = span.range;
  const Regime regime = span.plan->regime;
  const Vec<float> limit(span.plan->ordinary_limit * span.plan->ordinary_limit);
  Accumulator accumulator = so_far;
  Watch<T, kIsWatched<T, Accumulator>> watch;
  for (; at + kBlockSize <= range.size; at += kBlockSize) {
    bool is_ordinary = regime == Regime::kOrdinary;
    if (at < shared.size) {
      if (at % kStretch<T> == 0) accumulator.end_stretch();
      if (regime == Regime::kUnknown) {
        // In a single pass, the shared elements are the block's own gradient.
        add_block<T>(accumulator, formats.grad, shared.data, at, Log::kTable);
        if constexpr (std::is_same_v<T, float>) {
          is_ordinary = native::all_below(accumulator.square_bound().raw, limit.raw);
        }
      } else {
        prefetch_block_of<4, T>(formats.grad, shared.data, at);
        add_block<T>(accumulator, formats.grad, shared.data, at, Log::kPolynomial);
      }
    }
    if (!is_ordinary) break;
    if (at % kStretch<T> == 0) watch.end_stretch();
    updater.block(range.begin + at, true, watch);
  }
  report(watch, span);
  so_far = accumulator;
  return at;
}

template <class T, class Accumulator>
__attribute__((noinline)) int64_t loop_for_any_formats(const UpdateSpan& span, int64_t at,
                                                       Shared shared, Accumulator& accumulator) {
  return update_ordinary_blocks<T>(span.arrays->formats(), span, at, shared, accumulator);
}

template <class Accumulator, DType dtype, Width width>
int64_t loop_for(const UpdateSpan& span, int64_t at, Shared shared, Accumulator& accumulator) {
  return update_ordinary_blocks<float>({dtype, dtype, width}, span, at, shared, accumulator);
}

template <class Accumulator, DType dtype>
auto loop_for_width(Width width) {
  if (width == Width::kFull) return loop_for<Accumulator, dtype, Width::kFull>;
  if (width == Width::k16) return loop_for<Accumulator, dtype, Width::k16>;
  return loop_for<Accumulator, dtype, Width::k8>;
}

// The usual formats have loops of their own, without branches on them, which are up to a quarter
// faster. The baseline does without, as do the builds with sanitizers, where they take minutes.
template <class T, class Accumulator>
auto choose_loop([[maybe_unused]] Formats formats) {
#if (defined(__AVX2__) || defined(__aarch64__)) && !defined(GK_ONE_LOOP)
  if constexpr (std::is_same_v<T, float> && !std::is_same_v<Accumulator, SummaryAccumulator<T>>) {
    if (formats.param == DType::kFloat32)
      return loop_for_width<Accumulator, DType::kFloat32>(formats.width);
    if (formats.grad == DType::kBFloat16)
      return loop_for_width<Accumulator, DType::kBFloat16>(formats.width);
    if (formats.grad == DType::kFloat16)
      return loop_for_width<Accumulator, DType::kFloat16>(formats.width);
  }
#endif
  return loop_for_any_formats<T, Accumulator>;
}

template <class T, class Accumulator>
void update_blocks(const UpdateSpan& span, Shared shared, Accumulator& accumulator) {
  const auto loop = choose_loop<T, Accumulator>(span.arrays->formats());
  for (int64_t at = 0; at + kBlockSize <= span.range.size; at += kBlockSize) {
    at = loop(span, at, shared, accumulator);
    if (at + kBlockSize <= span.range.size)
      update_any_block<T, kIsWatched<T, Accumulator>>(span, span.range.begin + at);
  }
}

template <class T, bool is_watched>
__attribute__((noinline)) void update_tail(const UpdateSpan& span) {
  std::conditional_t<is_watched, NoSums<T>, MagnitudeAccumulator<T>> unused;
  with_padded_tail<T>(
      span, [&](const UpdateSpan& tail) GK_LAMBDA { update_blocks<T>(tail, {}, unused); });
}

template <class T, class Accumulator>
GK_INLINE void update_span(const UpdateSpan& span, Shared shared, Accumulator& accumulator) {
  if (span.range.size >= kBlockSize) update_blocks<T>(span, shared, accumulator);
  if (span.range.size % kBlockSize != 0) update_tail<T, kIsWatched<T, Accumulator>>(span);
}

template <class T>
void update_alone(const UpdateSpan& span) {
  NoSums<T> none;
  update_span<T>(span, {}, none);
}

template <class Stored, template <class> class Accumulator>
auto sum_and_update(const void* data, int64_t size, const UpdateSpan& update) {
  using T = Arithmetic<Stored>;
  Accumulator<T> accumulator;
  const int64_t shared = smaller(size, update.range.size) / kBlockSize * kBlockSize;
  update_span<T>(update, {data, shared}, accumulator);
  return accumulate(accumulator, static_cast<const Stored*>(data), shared, size);
}

template <class Stored>
DeviationSums deviations(const void* data, int64_t size, double pivot) {
  return accumulate(DeviationAccumulator<Arithmetic<Stored>>(pivot),
                    static_cast<const Stored*>(data), 0, size);
}

template <class Stored>
constexpr Kernels kKernels{
    sum_and_update<Stored, MagnitudeAccumulator>, sum_and_update<Stored, SummaryAccumulator>,
    update_alone<Arithmetic<Stored>>, deviations<Stored>, run_muon<Arithmetic<Stored>>};

}  // namespace

extern const KernelTable kTable{
    {kKernels<float>, kKernels<double>, kKernels<BFloat16>, kKernels<Float16>}};

}  // namespace gradkeel::GK_ISA
