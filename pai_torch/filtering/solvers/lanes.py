"""Batches of small matrices as (row, column, lane) tensors, whose products are elementwise on contiguous memory."""

import numpy as np
import torch
from torch import Tensor

# From this size, a batched matrix product is faster than elementwise ones.
MIN_MATMUL_SIZE = 7


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix product in each lane. An operand with one lane is shared."""
    (num_rows, size, num_left_lanes), (_, num_columns, num_right_lanes) = left.shape, right.shape
    if size == 1:
        return left * right
    if num_left_lanes == 1:
        return (left.squeeze(2) @ right.flatten(1)).view(num_rows, num_columns, -1)
    if num_right_lanes == 1:
        return torch.bmm(right.permute(2, 1, 0).expand(num_rows, -1, -1), left)
    if min(num_rows, size, num_columns) >= MIN_MATMUL_SIZE:
        product = left.permute(2, 0, 1).contiguous() @ right.permute(2, 0, 1).contiguous()
        return product.permute(1, 2, 0).contiguous()
    return (left.unsqueeze(2) * right).sum(1)


def transpose(matrices: Tensor) -> Tensor:
    return matrices.transpose(0, 1)


def allocate_like(example: Tensor, shape: tuple[int, ...]) -> Tensor:
    # NumPy asks the kernel for huge pages, which makes the first write to a large array several times faster.
    return torch.from_numpy(np.empty(shape)) if example.is_cpu else example.new_empty(shape)
