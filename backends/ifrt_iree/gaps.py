"""What IREE cannot run. Each is refused when compiling; none gives a wrong value."""

from ifrt_py.backend import Gap

GAPS = (
    Gap(
        "cholesky det eigvalsh inv qr solve svdvals triangular_solve",
        "JAX lowers linear algebra to LAPACK calls",
    ),
    Gap(
        "acos asin atan atan2 cbrt cos digamma gelu_tanh igamma lgamma polygamma remainder "
        "sin tan tanh",
        "IREE's embedded code has no float64 version of these functions",
        dtypes="float64",
        except_samples="empty",
    ),
    Gap(
        "cummax cummin cumprod cumsum",
        "IREE does not compile reduce_window on unsigned types",
        dtypes="uint*",
        except_samples="no_rows",
    ),
    Gap("max_pool_gradient", "IREE does not compile select_and_scatter with overlapping windows"),
    Gap(
        "argsort",
        "IREE puts the keys that a sort does not return on a stack of 32 KiB",
        samples="large_vector_*",
    ),
    Gap("rfft", "IREE transforms only in float32", dtypes="float64"),
    Gap("fft2", "IREE transforms one dimension only"),
    Gap("fft rfft", "IREE transforms only lengths that are powers of two", samples="*odd*"),
)
