// 3x3 convolution by Winograd's method: 16 products over patches of 2x2 output pixels, or 36 over 4x4.
//
// Filters stay in memory as they were packed, and are transformed as they are read.
#include "ops/convolution.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

constexpr int kLargestSpan = 6;
constexpr int64_t kFilterCost =
    8;  // Transforming filters takes as long as multiplying so many patches by them.

// The patches that cover the output. They are counted row by row, through the whole batch.
struct Patches {
    Patches(const Window& window, int side)
        : side(side),
          span(side + 2),
          planes(span * span),
          height(window.y.out),
          width(window.x.out),
          down(divide_up(height, side)),
          across(divide_up(width, side)) {}

    int64_t per_image() const { return down * across; }

    int side, span, planes;
    int64_t height, width, down, across;
};

// Consecutive patches, whose inputs lie transformed in planes.
struct Block {
    const float* transformed;
    int64_t plane, first, count;
};

// The sums of a strip of panels, for each of the products. Tiles write them in place, in chunks of patches.
struct Sums {
    Sums(const TileSet& set, int64_t patches, int64_t panels)
        : chunks(patches, kMostFinishedRows / set.tallest * set.tallest),
          chunk_size(panels * kSumsPerPanel),
          plane(chunks.count() * chunk_size + kPanelWidth) {}

    int64_t offset(int64_t chunk, int64_t panel, int64_t patch_in_chunk) const {
        return chunk * chunk_size + panel * kSumsPerPanel + patch_in_chunk * kPanelWidth;
    }

    EvenParts chunks;
    int64_t chunk_size;
    int64_t plane;  // An odd number of cache lines, as in the input's planes.
};

// Between transformed panels, in floats. Without the extra lines they would compete for the same cache sets.
int64_t filter_stride(int64_t channels) { return (channels + 5) * kPanelWidth; }

// In floats: a row of transformed filters, and the sums.
int64_t scratch_size(const Call& call, const Patches& patches, int64_t most_patches, int64_t channels,
                     int64_t most_panels) {
    int64_t plane = 0;
    for (int64_t panels = 1; panels <= most_panels; ++panels)
        plane = std::max(plane, Sums(float_kernel(call).tiles[panels - 1], most_patches, panels).plane);
    return most_panels * patches.span * filter_stride(channels) + patches.planes * plane;
}

// Each row of filters is transformed into `filters`, and multiplied by the float32 tiles.
void sum_by_stored_filters(const Product& product, const TileSet& set, const Patches& patches,
                           const Block& block, const char* packed, int64_t panels, const Sums& layout,
                           float* sums, float* filters) {
    const int64_t channels = product.depth, filter = filter_stride(channels);
    Product part;
    part.row_stride = part.depth = channels;
    Tile tile;
    tile.panel_stride = patches.span * filter * sizeof(float);
    // Meanwhile, the tiles share the job of fetching the next strip's filters.
    const int64_t tile_count = patches.planes * divide_up(block.count, set.tallest),
                  strip_bytes = panels * product.panel_bytes;
    tile.ahead = reinterpret_cast<uintptr_t>(packed) + strip_bytes;
    tile.pace = divide_up(256 * product.panel_bytes, tile_count * channels * kPanelWidth * sizeof(float));
    for (int row = 0, index = 0; row < patches.span; ++row) {
        for (int64_t panel = 0; panel < panels; ++panel)
            product.kernel->winograd_filters(patches.side, packed + panel * product.panel_bytes, channels,
                                             row, filters + patches.span * panel * filter, filter);
        for (int column = 0; column < patches.span; ++column, ++index) {
            part.rows = block.transformed + index * block.plane;
            tile.panel = reinterpret_cast<const char*>(filters + column * filter);
            tile.first_row = 0;
            for (int64_t chunk = 0; chunk < layout.chunks.count(); ++chunk) {
                const EvenParts tiles(layout.chunks.size(chunk), set.tallest);
                for (int64_t each = 0; each < tiles.count(); ++each, tile.first_row += tile.rows) {
                    tile.rows = tiles.size(each);
                    tile.sums = sums + index * layout.plane + layout.offset(chunk, 0, tiles.start(each));
                    set.by_rows[tile.rows](part, tile);
                    tile.ahead += strip_bytes / tile_count;
                }
            }
        }
    }
}

bool fits_registers(const ProductKernel& kernel, int64_t patches) {
    return kernel.winograd_tile && patches % kWinogradTilePatches == 0 && patches <= 3 * kWinogradTilePatches;
}

// The same sums to the last bit, for a block of large patches that `fits_registers`.
void sum_in_registers(const Product& product, const Block& block, const char* packed, int64_t panels,
                      const Sums& layout, float* sums) {
    const int64_t channels = product.depth, tiles = kLargestSpan * block.count / kWinogradTilePatches;
    const int64_t pace = divide_up(product.panel_bytes, tiles * channels);
    for (int64_t panel = 0; panel < panels; ++panel, packed += product.panel_bytes) {
        uintptr_t ahead = reinterpret_cast<uintptr_t>(packed) + product.panel_bytes;
        for (int row = 0; row < kLargestSpan; ++row)
            for (int64_t patch = 0; patch < block.count;
                 patch += kWinogradTilePatches, ahead += pace * channels)
                product.kernel->winograd_tile(
                    {packed, channels, row,
                     block.transformed + row * kLargestSpan * block.plane + patch * channels, block.plane,
                     sums + row * kLargestSpan * layout.plane + layout.offset(0, panel, patch), layout.plane,
                     ahead, pace});
    }
}

void multiply_patches(Call& call, const Product& product, const WindowRepair& repair, const Patches& patches,
                      const Block& block, int64_t first_panel, int64_t panels, float* scratch) {
    const auto [side, span, planes, height, width, down, across] = patches;
    const TileSet& set = float_kernel(call).tiles[panels - 1];
    const Sums layout(set, block.count, panels);
    float* const sums = scratch + span * panels * filter_stride(product.depth);
    const char* packed = static_cast<const char*>(product.panels) + first_panel * product.panel_bytes;
    if (side == 4 && fits_registers(*product.kernel, block.count))
        sum_in_registers(product, block, packed, panels, layout, sums);
    else
        sum_by_stored_filters(product, set, patches, block, packed, panels, layout, sums, scratch);

    // Runs of patches that lie in one row and one chunk.
    alignas(64) float lines[kLargestSpan - 2][kSumsPerPanel];
    for (int64_t patch = 0, chunk = 0, count; patch < block.count; patch += count) {
        chunk += patch == layout.chunks.start(chunk + 1);
        const int64_t row = (block.first + patch) / across, left = (block.first + patch) % across;
        count = std::min({across - left, layout.chunks.start(chunk + 1) - patch, kMostFinishedRows / side});
        const int64_t y = row % down * side, pixel = (row / down * height + y) * width + left * side;
        const int64_t pixels = std::min(side * count, width - left * side);
        for (int64_t panel = 0; panel < panels; ++panel) {
            const bool is_finite = call.kernels.winograd_output(
                side, sums + layout.offset(chunk, panel, patch - layout.chunks.start(chunk)), layout.plane,
                count, lines[0]);
            const int64_t column = (first_panel + panel) * kPanelWidth;
            for (int64_t line = 0; line < side && y + line < height; ++line) {
                const int64_t first = pixel + line * width;
                if (!is_finite) repair.repair(first, pixels, column, lines[line]);
                call.note_overflow(call.kernels.finish(product, first, pixels, column, lines[line]));
            }
        }
    }
}

}  // namespace

int winograd_side(const Call& call, const Window& window, const Epilogue& epilogue) {
    const auto plain = [](const WindowAxis& axis) {
        return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
    };
    const ProductKernel& kernel = weights_kernel(call);
    if (!kernel.winograd_filters || !plain(window.y) || !plain(window.x) || call.has("group") ||
        window.batch == 0 || window.channels < 16 || call.integer("columns") < 16)
        return 0;
    const int64_t small = Patches(window, 2).per_image(), large = Patches(window, 4).per_image();
    if (small < 16) return 0;
    // Large patches err by some parts in a million, which only a rounding to 16 bits hides.
    const bool is_less_work =
        fits_registers(kernel, large) || 36 * (large + kFilterCost) < 16 * (small + kFilterCost);
    if (is_less_work && epilogue.product().dtype != DType::Float32) return 4;
    // Filters that outgrow the first-level cache cost more to transform, and need more patches to repay that.
    return window.channels <= 128 || small >= 25 ? 2 : 0;
}

void convolve_by_winograd(Call& call, Window window, const Epilogue& epilogue, int side) {
    const Patches patches(window, side);
    window.y.after += patches.down * side - window.y.out;
    window.x.after += patches.across * side - window.x.out;
    const int64_t channels = window.channels, line = window.x.padded() * channels;
    const int64_t all = window.batch * patches.per_image();
    Product product = epilogue.product();
    use_panels(product, weights_kernel(call), call.input(kWeights).data, 9 * channels);
    product.depth = channels;

    // Enough patches to repay transforming the filters, and few enough to stay in the second-level cache.
    const int64_t most_patches = side == 4        ? (channels <= 64 ? 64 : 48)
                                 : channels <= 32 ? 48
                                                  : std::clamp<int64_t>(4096 / channels, 60, 96);
    const Sharing sharing = share_evenly(float_kernel(call), all, product.columns, most_patches,
                                         call.threads(), kFilterCost, 0.5);
    const int64_t blocks = sharing.blocks, strips = sharing.strips;
    const int64_t panels = divide_up(product.columns, kPanelWidth), largest = divide_up(all, blocks);
    // Each thread transforms the block that it is working on, which is quicker than reading another's cache.
    // Only where many would repeat one block do they first share the transforming.
    const bool is_private = sharing.sharers <= 4;

    // An odd number of cache lines, or the planes would compete for one cache set.
    const int64_t plane = (divide_up((is_private ? largest : all) * channels, 16) | 1) * 16;
    const Tensor planes =
        call.allocate(DType::Float32, {is_private ? call.threads() : 1, patches.planes * plane});
    const Tensor data = with_layout(call, call.input(kData), true),
                 lines = call.scratch_per_thread(patches.span * line);
    const DataReader read_data(call, data);
    const auto transform = [&](int64_t first, int64_t end, float* out, int thread) {
        for (int64_t patch = first, count; patch < end; patch += count, out += count * channels) {
            const int64_t row = patch / patches.across, left = patch % patches.across;
            count = std::min(patches.across - left, end - patch);
            // A ring of lines, of which each row of patches keeps two for the next.
            const float* tops[kLargestSpan];
            for (int index = 0; index < patches.span; ++index) {
                const int64_t y = row % patches.down * side + index;
                float* slot = row_of(lines, thread) + y % patches.span * line;
                if (index >= 2 || patch == first || row % patches.down == 0)
                    read_padded_line(read_data, window, row / patches.down, y, DType::Float32, slot);
                tops[index] = slot + left * side * channels;
            }
            call.kernels.winograd_input(side, tops, count, channels, out, plane);
        }
    };
    if (!is_private)
        call.parallel_ranges(all, patches.planes * channels, [&](int64_t first, int64_t end, int thread) {
            transform(first, end, planes.as<float>() + first * channels, thread);
        });

    const WindowRepair repair(call, data, product, 3 * channels);
    const Tensor scratch =
        call.scratch_per_thread(scratch_size(call, patches, largest, channels, divide_up(panels, strips)));
    PreparedBlocks prepared(call);
    const double cost = double(patches.planes) * double(all) * double(channels * panels);
    call.parallel(blocks * strips, cost, [&](int64_t task, int thread) {
        const int64_t first = task / strips * all / blocks, end = (task / strips + 1) * all / blocks;
        float* transformed = is_private ? row_of(planes, thread) : planes.as<float>() + first * channels;
        if (is_private && prepared.moves_to(first, thread)) transform(first, end, transformed, thread);
        const int64_t panel = task % strips * panels / strips, next = (task % strips + 1) * panels / strips;
        multiply_patches(call, product, repair, patches, {transformed, plane, first, end - first}, panel,
                         next - panel, row_of(scratch, thread));
    });
}

}  // namespace narrowcast
