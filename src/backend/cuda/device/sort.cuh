// Writes the experts' table of tile/dealing.h, by a counting sort in one worker. The order of an
// expert's pairs differs from run to run, but no pair's sums depend on its place.
template <int MATRICES, int SPAN, class Choose>
FN void sort_pairs(i32 *table, int list, int pairs, Choose choose) {
    constexpr int AT_ONCE = 8;
    int *const places = (int *)shared().scratch;
    const auto for_each_pair = [&](auto visit) {
#pragma unroll 1
        for (int first = thread_id(); first < pairs; first += AT_ONCE * CONSUMERS) {
            int chosen[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                chosen[i] = choose(min(first + i * CONSUMERS, pairs - 1));
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * CONSUMERS < pairs) {
                    visit(first + i * CONSUMERS, atomicAdd(&places[chosen[i]], 1));
                }
            }
        }
    };
    for (int matrix = thread_id(); matrix < MATRICES; matrix += CONSUMERS) {
        places[matrix] = 0;
    }
    consumers_barrier();
    for_each_pair([](int, int) {});
    consumers_barrier();
    if (warp_id() == 0) {
        // A lane has a run of matrices. It counts their pairs, and their entries.
        constexpr int OWN = (MATRICES + 31) / 32;
        const int lane = lane_id(), end = min((lane + 1) * OWN, MATRICES);
        int2 own = {0, 0};
        for (int matrix = lane * OWN; matrix < end; matrix++) {
            own.x += places[matrix], own.y += (places[matrix] + SPAN - 1) / SPAN;
        }
        int2 after = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            const int x = __shfl_sync(ALL_LANES, after.x, max(lane - distance, 0));
            const int y = __shfl_sync(ALL_LANES, after.y, max(lane - distance, 0));
            after.x += lane < distance ? 0 : x, after.y += lane < distance ? 0 : y;
        }
        if (lane == 31) {
            table[TABLE_PAIRS] = after.x, table[TABLE_ENTRIES] = after.y;
        }
        int place = after.x - own.x;
        uint4 *entry = (uint4 *)(table + TABLE_HEAD_WORDS) + (after.y - own.y);
        for (int matrix = lane * OWN; matrix < end; matrix++) {
            const int count = places[matrix];
            places[matrix] = place;
            for (int done = 0; done < count; done += SPAN) {
                *entry++ = make_uint4(place + done, min(SPAN, count - done), matrix, 0);
            }
            place += count;
        }
    }
    consumers_barrier();
    for_each_pair([&](int pair, int place) { table[list + place] = pair; });
}
