"""Which custom calls are XLA's, JAX's or ours, and so read no options and have no effects."""

import re
from collections.abc import Iterable

# Whole names: a user's kernel may begin as one of these does.
_ROUTINES = (
    "geqp3|geqrf|getrf|orgqr|ungqr|ormqr|unmqr|potrf|gesdd|gesvd|gesvdj|gesvdp|syevd|heevd|syevj|"
    "geev|gees|gehrd|sytrd|hetrd|gtsv|gtsv2|trsm|syrk|csrlsvqr|eig_real|eig_comp|"
    "getrf_batched|geqrf_batched|lu_pivots_to_permutation|cholesky_update|threefry2x32|"
    "tridiagonal_solve_perturbed|(csr|coo)_(todense|fromdense|matvec|matmat)"
)
_OWN = (
    "Sharding|SPMDFullToShardShape|SPMDShardToFullShape|ApproxTopK|TopK|LayoutConstraint|"
    r"annotate_device_placement|(dynamic_)?ducc_fft|cpu_(digamma|lgamma)_ffi|"
    "tridiagonal_solve_perturbed_ffi|"
    "ifrt_packed_(product|rows|attention|lookup)_(avx512dot|avx512|avx2|neon)|"
    "ifrt_packed_store|ifrt_zeros|"
    r"(xla\.sdy|mhlo|stablehlo)\.\w+|__(cudnn|cublas)\$[\w$]+|"
    rf"((lapack|blas)_[sdcz]?|(cu|hip)(solver|blas|sparse|hybrid)?_)({_ROUTINES})(_ffi)?"
)


def may_read_options(targets: Iterable[str], bytecode: bytes) -> bool:
    """Whether a program with these calls has a kernel or a callback that can see custom options."""
    # Of host callbacks, only those that ask for the run id can find them.
    calls = others(targets)
    return bool(calls) and (not all(map(is_host_callback, calls)) or b"ifrt.run_id" in bytecode)


def is_host_callback(target: str) -> bool:
    """Whether it calls back into the Python process that traced the program."""
    return (
        re.fullmatch(r"xla_(ffi_|buffer_)?(partitioned_)?python_\w+_callback", target) is not None
    )


def others(targets: Iterable[str]) -> list[str]:
    """The targets that are someone else's kernels, or host callbacks."""
    return [target for target in targets if not re.fullmatch(_OWN, target)]
