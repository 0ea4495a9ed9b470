// Winograd's transform of filters. kernels/winograd.hpp has the points.
#include "gemm/weights.hpp"

namespace sonnx {
namespace {

template <int Points> std::vector<double> finite_points() {
  std::vector<double> points{0};
  for (const double p : WinogradPairs<Points>::kAt) {
    points.push_back(p);
    points.push_back(-p);
  }
  return points;
}

// G[a][k] = a^k over the product of (a - b) for the other finite points b. Infinity takes the last tap.
std::vector<double> transform_of_line(int count, int taps) {
  const std::vector<double> points = count == 4   ? finite_points<4>()
                                     : count == 6 ? finite_points<6>()
                                                  : finite_points<8>();
  std::vector<double> g;
  for (const double a : points) {
    double divisor = 1, power = 1;
    for (const double b : points) divisor *= a == b ? 1 : a - b;
    for (int k = 0; k < taps; ++k, power *= a) g.push_back(power / divisor);
  }
  for (int k = 0; k < taps; ++k) g.push_back(k == taps - 1);
  return g;
}

// A row for each point, and a column for each tap.
std::vector<float> transform_of(const WinogradTile& tile, int taps) {
  const std::vector<double> line = transform_of_line(tile.points, taps);
  if (!tile.is_square) return {line.begin(), line.end()};
  std::vector<float> g;
  for (int point = 0; point < tile.points * tile.points; ++point) {
    for (int k = 0; k < taps * taps; ++k)
      g.push_back(static_cast<float>(line[point / tile.points * taps + k / taps] *
                                     line[point % tile.points * taps + k % taps]));
  }
  return g;
}

WinogradTile tile_of(const Dims& given) {
  const Dims known[] = {{4, 2, 1}, {6, 4, 1}, {8, 4, 0}, {8, 5, 0}, {8, 6, 0}};
  require(std::find(std::begin(known), std::end(known), given) != std::end(known), "a tile that has a transform");
  return {static_cast<int>(given[0]), static_cast<int>(given[1]), given[2] != 0};
}

}  // namespace

void Weights::pack_winograd(const Settings& settings, const Tensor& given) {
  tile = tile_of(settings.integers("tile"));
  taps = segments;
  require(given.type == Type::f32 && groups == 1 && (!tile.is_square || taps == 9), "one group of float32 filters");
  const int along = tile.points - tile.outputs + 1, piece = tile.is_square ? along * along : along;
  const int64_t channels = length, pieces = divide_up(taps, piece);
  segments = tile.is_square ? tile.points * tile.points : tile.points;
  length = times(pieces, channels);
  lay_out_panels(target->gemm_f32);
  data = settings.store.take(times(panels, panel_bytes));

  const std::vector<float> g = transform_of(tile, along);
  std::vector<const char*> rows(segments);
  for (int64_t point = 0; point < segments; ++point) rows[point] = reinterpret_cast<const char*>(&g[point * piece]);
  const Scratch scratch = settings.context.scratch(times(taps, width));
  settings.context.each(panels * channels, segments * width, [&](int64_t task, int thread) {
    const int64_t p = task / channels, channel = task % channels;
    const int count = static_cast<int>(std::min(width, columns - p * width));
    float* by_tap = scratch.of(thread);
    target->pack_columns(given.as<float>() + channel * given.strides[2] + p * width * given.strides[3], taps, count,
                         given.strides[1], given.strides[3], by_tap, width);
    for (int64_t i = 0; i < pieces; ++i) {
      const KSegment depth{0, std::min<int64_t>(piece, taps - i * piece)};
      target->gemm_f32({rows.data(), static_cast<int>(segments), &depth, 1,
                        reinterpret_cast<const char*>(by_tap + i * piece * width), 4 * width, count,
                        data + p * panel_bytes + (i * channels + channel) * 4 * width, length * width, false, nullptr});
    }
  });
}

}  // namespace sonnx
