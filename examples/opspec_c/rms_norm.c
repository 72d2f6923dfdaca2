/* RMS norm on dense rows of float32. Sums are taken in double. */
#include <math.h>
#include <stddef.h>

static double inverse_rms(const float *x, size_t width, double eps) {
    double squares = 0;
    for (size_t i = 0; i < width; i++) squares += (double)x[i] * x[i];
    return 1 / sqrt(squares / width + eps);
}

void forward(const float *x, const float *weight, float *y, size_t rows, size_t width, double eps) {
    for (size_t row = 0; row < rows; row++, x += width, y += width) {
        double factor = inverse_rms(x, width, eps);
        for (size_t i = 0; i < width; i++) y[i] = x[i] * factor * weight[i];
    }
}

/* Adds to dweight, which the caller has zeroed. */
void backward(const float *dy, const float *x, const float *weight, float *dx, double *dweight,
              size_t rows, size_t width, double eps) {
    for (size_t row = 0; row < rows; row++, dy += width, x += width, dx += width) {
        double factor = inverse_rms(x, width, eps), along = 0;
        for (size_t i = 0; i < width; i++) along += x[i] * factor * dy[i] * weight[i] / width;
        for (size_t i = 0; i < width; i++) {
            dx[i] = ((double)dy[i] * weight[i] - x[i] * factor * along) * factor;
            dweight[i] += dy[i] * (x[i] * factor);
        }
    }
}
