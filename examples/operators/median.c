void running_median(const float *input, float *output, void *scratch,
                    int32_t signals, int32_t length, int32_t width) {
    float *const sorted = (float *)scratch;
    for (; signals; signals--, input += length) {
        for (int first = 0; first + width <= length; first++) {
            for (int count = 0; count < width; count++) {
                int at = count;
                for (; at && sorted[at - 1] > input[first + count]; at--) sorted[at] = sorted[at - 1];
                sorted[at] = input[first + count];
            }
            *output++ = sorted[width / 2];
        }
    }
}
