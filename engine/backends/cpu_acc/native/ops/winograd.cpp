// 3x3 convolution by Winograd's F(2x2, 3x3): sixteen products over patches of 2x2 output pixels.
//
// Filters stay in memory as they were packed, and are transformed as they are read.
#include "ops/convolution.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

// Rows of patches, counted through the whole batch, whose inputs lie transformed in 16 planes.
struct Patches {
    const float* transformed;
    int64_t plane, height, width, first_row, rows;

    int64_t across() const { return divide_up(width, 2); }
};

// The sums of a strip of panels, for each of the 16 products. Tiles write them in place, in chunks of
// patches.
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

// In floats: a row of transformed filters, the sums, and two lines of pixels.
int64_t scratch_size(const Call& call, const Patches& block, int64_t channels, int64_t most_panels) {
    int64_t plane = 0;
    for (int64_t panels = 1; panels <= most_panels; ++panels)
        plane = std::max(
            plane, Sums(float_kernel(call).tiles[panels - 1], block.rows * block.across(), panels).plane);
    return (most_panels * 4 * channels + 4 * block.across()) * kPanelWidth + 16 * plane;
}

void multiply_patches(Call& call, const Product& product, const WindowRepair& repair, const Patches& block,
                      int64_t first_panel, int64_t panels, float* scratch) {
    const int64_t channels = product.depth, across = block.across(), down = divide_up(block.height, 2);
    const int64_t filter = channels * kPanelWidth, patches = block.rows * across;
    const TileSet& set = float_kernel(call).tiles[panels - 1];
    const Sums layout(set, patches, panels);
    float *const filters = scratch, *const upper = filters + 4 * panels * filter;
    float *const lower = upper + 2 * across * kPanelWidth, *const sums = lower + 2 * across * kPanelWidth;
    const char* packed = static_cast<const char*>(product.panels) + first_panel * product.panel_bytes;

    Product part;
    part.row_stride = part.depth = channels;
    Tile tile;
    tile.panel_stride = 4 * filter * sizeof(float);
    // Meanwhile, the tiles share the job of fetching the next strip's filters.
    const int64_t tile_count = 16 * divide_up(patches, set.tallest),
                  strip_bytes = panels * product.panel_bytes;
    tile.ahead = reinterpret_cast<uintptr_t>(packed) + strip_bytes;
    tile.pace = divide_up(256 * product.panel_bytes, tile_count * filter * sizeof(float));
    for (int index = 0; index < 16; ++index) {
        for (int64_t panel = 0; index % 4 == 0 && panel < panels; ++panel)
            product.kernel->winograd_filters(packed + panel * product.panel_bytes, channels, index / 4,
                                             filters + 4 * panel * filter);
        part.rows = block.transformed + index * block.plane;
        tile.panel = reinterpret_cast<const char*>(filters + index % 4 * filter);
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

    // Runs of patches that lie in one row and one chunk.
    for (int64_t patch = 0, chunk = 0, count; patch < patches; patch += count) {
        chunk += patch == layout.chunks.start(chunk + 1);
        const int64_t row = block.first_row + patch / across, left = patch % across * 2, y = row % down * 2;
        count = std::min({across - left / 2, layout.chunks.start(chunk + 1) - patch, kMostFinishedRows / 2});
        const int64_t pixel = (row / down * block.height + y) * block.width + left;
        for (int64_t panel = 0; panel < panels; ++panel) {
            const bool is_finite = call.kernels.winograd_output(
                sums + layout.offset(chunk, panel, patch - layout.chunks.start(chunk)), layout.plane, count,
                upper, lower);
            const int64_t pixels = std::min(2 * count, block.width - left),
                          column = (first_panel + panel) * kPanelWidth;
            for (int64_t line = 0; line < 2 && y + line < block.height; ++line) {
                const int64_t first = pixel + line * block.width;
                if (!is_finite) repair.repair(first, pixels, column, line ? lower : upper);
                call.note_overflow(call.kernels.finish(product, first, pixels, column, line ? lower : upper));
            }
        }
    }
}

}  // namespace

bool suits_winograd(const Call& call, const Window& window) {
    const auto plain = [](const WindowAxis& axis) {
        return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
    };
    // Filters that outgrow the first-level cache cost more to transform, and need more patches to repay that.
    const int64_t least_patches = window.channels > 128 ? 25 : 16;
    return weights_kernel(call).winograd_filters && plain(window.y) && plain(window.x) &&
           !call.has("group") && window.batch > 0 && window.channels >= 16 && call.integer("columns") >= 16 &&
           divide_up(window.y.out, 2) * divide_up(window.x.out, 2) >= least_patches;
}

void convolve_by_winograd(Call& call, Window window, const Epilogue& epilogue) {
    window.y.after += window.y.out % 2;
    window.x.after += window.x.out % 2;
    const int64_t channels = window.channels, line = window.x.padded() * channels;
    const int64_t down = divide_up(window.y.out, 2), across = divide_up(window.x.out, 2);
    const int64_t rows = window.batch * down, panels = divide_up(call.integer("columns"), kPanelWidth);
    // Enough patches to repay transforming the filters, and few enough to stay in the second-level cache.
    const int64_t most_patches = channels <= 32 ? 48 : std::clamp<int64_t>(4096 / channels, 60, 96);
    int64_t blocks = divide_up(rows * across, most_patches);
    const bool shares_rows = blocks >= call.threads() || panels < 2 * call.threads();
    if (shares_rows) blocks = round_up(blocks, call.threads());
    // Each thread transforms the block that it is working on, which is quicker than reading another's cache.
    // Only where many would repeat one block do they first share the transforming.
    const bool is_private = call.threads() <= 4 * blocks;
    blocks = std::min(blocks, rows);
    const int64_t block = divide_up(rows, blocks);

    // An odd number of cache lines, or the 16 planes would compete for one cache set.
    const int64_t plane = (divide_up((is_private ? block : rows) * across * channels, 16) | 1) * 16;
    const Tensor planes = call.allocate(DType::Float32, {is_private ? call.threads() : 1, 16 * plane});
    const Tensor data = with_layout(call, call.input(kData), true), lines = call.scratch_per_thread(4 * line);
    const DataReader read_data(call, data);
    const auto transform = [&](int64_t first, int64_t end, float* out, int thread) {
        for (int64_t row = first; row < end; ++row, out += across * channels) {
            // A ring of four lines, of which each row of patches replaces two.
            const float* tops[4];
            for (int64_t index = 0; index < 4; ++index) {
                const int64_t y = row % down * 2 + index;
                float* slot = row_of(lines, thread) + y % 4 * line;
                if (index >= 2 || row == first || row % down == 0)
                    read_padded_line(read_data, window, row / down, y, DType::Float32, slot);
                tops[index] = slot;
            }
            call.kernels.winograd_input(tops, across, channels, out, plane);
        }
    };
    if (!is_private)
        call.parallel_ranges(rows, 16 * across * channels, [&](int64_t first, int64_t end, int thread) {
            transform(first, end, planes.as<float>() + first * across * channels, thread);
        });

    Product product = epilogue.product();
    use_panels(product, weights_kernel(call), call.input(kWeights).data, 9 * channels);
    product.depth = channels;
    const WindowRepair repair(call, data, product, 3 * channels);
    // Strips are few and long, so where threads share them, each must get as many panels as the next.
    const int64_t widest = strips_of(float_kernel(call), product.columns).size(0);
    const int64_t sharers = shares_rows ? 1 : divide_up(call.threads(), blocks);
    const int64_t strips = std::min(round_up(divide_up(panels, widest), sharers), panels);
    const Patches largest{nullptr, plane, window.y.out, window.x.out, 0, block};
    const Tensor scratch = call.scratch_per_thread(scratch_size(call, largest, channels, widest));
    PreparedBlocks prepared(call);
    const double cost = 16.0 * double(rows * across) * double(channels * panels);
    call.parallel(blocks * strips, cost, [&](int64_t task, int thread) {
        const int64_t first = task / strips * rows / blocks, end = (task / strips + 1) * rows / blocks;
        float* transformed =
            is_private ? row_of(planes, thread) : planes.as<float>() + first * across * channels;
        if (is_private && prepared.moves_to(first, thread)) transform(first, end, transformed, thread);
        const Patches patches{transformed, plane, window.y.out, window.x.out, first, end - first};
        const int64_t panel = task % strips * panels / strips, next = (task % strips + 1) * panels / strips;
        multiply_patches(call, product, repair, patches, panel, next - panel, row_of(scratch, thread));
    });
}

}  // namespace narrowcast
