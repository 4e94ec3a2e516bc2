"""Test matrices, and a comparison of bytes that says where they differ."""

import torch


def raw(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same_bytes(actual, expected, what=""):
    assert actual.numel() == expected.numel(), f"{what}: {actual.shape} against {expected.shape}"
    a, e = raw(actual), raw(expected)
    assert len(a) == len(e), f"{what}: {actual.dtype} against {expected.dtype}"
    if not torch.equal(a, e):
        differing = (a != e).nonzero().flatten()
        first = int(differing[0])
        raise AssertionError(
            f"{what}: {len(differing)} of {len(a)} bytes differ, first at item "
            f"{first // actual.element_size()} of {list(actual.shape)}: "
            f"{int(a[first]):#04x}, expected {int(e[first]):#04x}"
        )


def weights(*shape, dtype=torch.bfloat16, seed=0):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def awkward(rows, cols, dtype, seed=0):
    """Rows and columns of very different sizes, with zeros of both signs and subnormals."""
    generator = torch.Generator().manual_seed(seed)
    reach = 3 if dtype == torch.float16 else 9

    def powers(*shape):
        return 2.0 ** torch.randint(-2 * reach, reach, shape, generator=generator)

    x = (torch.randn(rows, cols, generator=generator) * powers(rows, 1) * powers(1, cols)).to(dtype)
    x[2::7] = 0
    x[3::11] = x[3::11].sign() * torch.finfo(dtype).tiny / 4
    x[:, 5::13] *= -0.0
    x[:, 32:64] = 0
    return x


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()]
