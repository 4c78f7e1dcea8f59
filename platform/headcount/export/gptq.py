"""GPTQ weight quantization (Frantar et al., 2023)."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
_BLOCK_SIZE = 64
_MAX_WEIGHT = 127
# AVX2 adds pairs of uint8 × int8 products in int16, which saturates unless 255 × |the sum of their weights| <= 32767.
_MAX_PAIR_SUM = 128
_CLIPPING_MARGIN = 0.985  # Error compensation can move the largest weight outward.


class QuantizedWeights(NamedTuple):
    values: NDArray[np.int8]  # (groups, outputs per group, inputs per group)
    scales: Floats  # (outputs,)
    bias_correction: Floats  # (outputs,). Cancels the mean output error.


def quantize_weights(
    weights: Floats,
    input_mean: Floats,
    input_covariance: Floats | None,
    *,
    partners: NDArray[np.intp] | None,
    damping: float,
) -> QuantizedWeights:
    """Round `weights` to int8, with one scale per output.

    Each column's rounding error is compensated in the columns that are not yet rounded. `weights` has the shape
    (groups, outputs, inputs), `input_mean` (groups, inputs) and `input_covariance` (groups, inputs, inputs).
    `damping` is the fraction of the mean variance that is added to the diagonal. Without a covariance, each weight
    is rounded to the nearest integer.

    For each input, `partners` has the input whose product is added to its own in int16. An input that is its own
    partner is safe beside any other. None is for kernels that accumulate in int32.
    """
    steps = np.abs(weights) / _MAX_WEIGHT
    if partners is not None:
        steps = np.maximum(steps, np.abs(weights + weights[..., partners]) / _MAX_PAIR_SUM)
    scales = steps.max(axis=2, keepdims=True) / _CLIPPING_MARGIN + np.float32(1e-12)
    exact = weights / scales
    values = exact.round() if input_covariance is None else _round_columns(exact, input_covariance, partners, damping)
    bias_correction = ((exact - values) * scales * input_mean[:, None]).sum(axis=2)
    return QuantizedWeights(values.astype(np.int8), scales.ravel(), bias_correction.ravel())


def _round_columns(
    exact: Floats, input_covariance: Floats, partners: NDArray[np.intp] | None, damping: float
) -> Floats:
    # High-variance inputs are rounded first, while the most columns remain to compensate for them.
    order = np.argsort(-np.einsum("gii->gi", input_covariance).sum(axis=0), kind="stable")
    propagation = _compute_error_propagation(input_covariance[:, order[:, None], order], damping)
    remaining = np.ascontiguousarray(exact.mT[:, order])
    rounded, ranks = np.zeros_like(remaining), np.argsort(order)
    for start in range(0, len(order), _BLOCK_SIZE):
        end = start + _BLOCK_SIZE
        errors = np.empty_like(remaining[:, start:end])
        for offset, index in enumerate(range(start, min(end, len(order)))):
            update = propagation[:, None, start:index, index] @ errors[:, :offset]
            column = remaining[:, index] - update[:, 0]
            values = column.round().clip(-_MAX_WEIGHT, _MAX_WEIGHT)
            if partners is not None and (partner_index := ranks[partners[order[index]]]) == index:
                values = values.clip(-_MAX_PAIR_SUM // 2, _MAX_PAIR_SUM // 2)
            elif partners is not None:  # A partner that is not yet rounded is 0, and is clipped in its turn.
                values = values.clip(
                    -_MAX_PAIR_SUM - rounded[:, partner_index], _MAX_PAIR_SUM - rounded[:, partner_index]
                )
            rounded[:, index] = values
            errors[:, offset] = column - rounded[:, index]
        remaining[:, end:] -= propagation[:, start:end, end:].mT @ errors
    return rounded[:, ranks].mT


def _compute_error_propagation(covariance: Floats, damping: float) -> Floats:
    """Return the upper Cholesky factor of the inverse of the damped `covariance`, with each row's diagonal set to 1."""
    size = covariance.shape[1]
    ridge = damping * np.einsum("gii->g", covariance).clip(min=0) / size + 1e-9
    damped = covariance + ridge[:, None, None] * np.eye(size)
    factor = np.linalg.cholesky(np.linalg.inv(damped), upper=True)
    return np.asarray(factor / np.einsum("gii->gi", factor)[:, :, None], np.float32)
