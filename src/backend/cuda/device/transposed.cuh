// The products of the contraction P, where its matrices are [K, N].
//
// A slot is four tiles by 32 columns of each warp. Lanes copy a tile's 16 bytes of each column to
// where one ldmatrix turns them into side A.
template <class P, int K, int PANEL, int TILES, int MATRICES> struct Transposed {
    typedef typename P::W W;
    static constexpr int CHUNK = P::CHUNK, WIDTH = P::WIDTH, QUADS = P::QUADS;

    static FN void load(Loader &l, int count, int panel, const W *first, i64 pitch) {
        const int own = lane_id() % TRANSPOSED_TILES, within = lane_id() / TRANSPOSED_TILES;
        const u32 place = own * 512 + (within / 2 * 8 + within % 2) * 16;
        for (int tile = 0; tile * STRIPS < count; tile += TRANSPOSED_TILES) {
            const bool wanted = (tile + own) * STRIPS < count;
#pragma unroll 1
            for (int turn = 0; turn < P::chunks_in(panel) * WIDTH; turn++) {
                if (!l.claim_slot()) {
                    continue;
                }
                const int begin =
                    (panel * PANEL + turn / WIDTH) * CHUNK + turn % WIDTH * 32 + within;
#pragma unroll
                for (int i = 0; i < WARPS * 4; i++) {
                    const int k = begin + i / 4 * 32 * WIDTH + i % 4 * 8;
                    const bool exists = wanted && (K % CHUNK == 0 || k < K);
                    l.copy_or_zero(place + i / 4 * TRANSPOSED_TILES * 512 + i % 4 * 32,
                                   exists ? first + k * pitch + (tile + own) * STRIPS : first,
                                   exists);
                }
                l.end_slot();
            }
        }
    }

    static FN void multiply_tiles(Consumer &w, int turn, float (&sums)[TRANSPOSED_TILES][QUADS]) {
        uint2 x[QUADS];
        float scales[QUADS];
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            x[quad] =
                P::Share::pairs_at(w, w.thread, quad, turn / WIDTH * CHUNK + turn % WIDTH * 32);
            scales[quad] = P::Share::scale_at(w, w.thread, quad, turn / WIDTH);
        }
        const u32 own =
            shared_address(w.take_slot()) + warp_id() * TRANSPOSED_TILES * 512 + lane_id() * 16;
#pragma unroll
        for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
            u32 words[4];
            load_transposed(words, own + tile * 512);
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                float c[4] = {};
                mma<W>(c, words, x[quad].x, x[quad].y);
                sums[tile][quad] = P::add_scaled(sums[tile][quad], c[0] + c[3], scales[quad]);
            }
        }
        w.release_slot();
    }

    static FN void multiply(Consumer &w, int count, int panel) {
#pragma unroll 1
        for (int matrix = 0; matrix < MATRICES; matrix++) {
#pragma unroll 1
            for (int first = 0; first * STRIPS < count; first += TRANSPOSED_TILES) {
                float sums[TRANSPOSED_TILES][QUADS];
#pragma unroll
                for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
                    P::begin_tile(w, w.thread, matrix * TILES + first + tile, panel, sums[tile]);
                }
#pragma unroll 2
                for (int turn = 0; turn < P::chunks_in(panel) * WIDTH; turn++) {
                    multiply_tiles(w, turn, sums);
                }
#pragma unroll
                for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
                    P::end_tile(w, w.thread, matrix * TILES + first + tile, sums[tile], ~0u);
                }
            }
        }
    }
};
