import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import generator
from support.ranks import join_group, rank
from torch.distributed.device_mesh import init_device_mesh

from lightning_ddp_guard.taps import device_fingerprint, fingerprint

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.float8_e4m3fn]
DTYPES += [torch.int64, torch.int16, torch.uint8]
both_paths = pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])


def digest(tensor, on_device):
    return fingerprint.digests([tensor], as_on_device=on_device)[0]


@both_paths
@given(st.sampled_from(DTYPES), st.integers(1, 70), st.data())
def test_any_one_bit_shows(on_device, dtype, size, data):
    raw = torch.tensor(list(data.draw(st.binary(min_size=size * dtype.itemsize, max_size=size * dtype.itemsize))))
    raw = raw.to(torch.uint8)
    flipped = raw.clone()
    flipped[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert digest(raw.view(dtype), on_device) == digest(raw.clone().view(dtype), on_device)
    assert digest(raw.view(dtype), on_device) != digest(flipped.view(dtype), on_device)


@both_paths
def test_what_sums_and_xors_miss(on_device):
    values = torch.arange(1.0, 65)
    swapped = torch.cat([values[2:4], values[:2], values[4:]])
    tensors = [values, swapped, -values, values.view(8, 8), values.view(8, 8).T, torch.zeros(64), torch.ones(64)]
    tensors += [-torch.zeros(64), torch.zeros(0), torch.zeros(()), torch.ones(3, dtype=torch.bool)]
    assert len(set(fingerprint.digests(tensors, on_device))) == len(tensors)


@both_paths
@pytest.mark.parametrize("chunk", [64, 4 << 20])
def test_equal_values_agree_in_any_memory_layout(on_device, chunk, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHUNK_BYTES", chunk)
    image = torch.randn(3, 5, 7, 2, generator=torch.Generator().manual_seed(0)).half()
    offset = torch.cat([image.new_zeros(1), image.flatten()])[1:].view(image.shape)
    same = [image, image.to(memory_format=torch.channels_last), offset, torch.nn.Parameter(image.clone())]
    assert len(set(fingerprint.digests(same, on_device))) == 1
    assert digest(image[:1].expand(4, -1, -1, -1), on_device) == digest(image[:1].repeat(4, 1, 1, 1), on_device)
    changed = image.clone()
    changed[-1, -1, -1, -1] += 1
    assert digest(changed, on_device) != digest(image, on_device)


@both_paths
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8),
        lambda t: torch.nested.nested_tensor([t[0], t[1, :2]]),
        lambda t: torch.complex(t, t).conj(),
    ],
)
def test_other_layouts(on_device, convert):
    eye = torch.eye(4)
    assert digest(convert(eye), on_device) == digest(convert(eye.clone()), on_device)
    assert digest(convert(eye), on_device) != digest(convert(eye.flip(0)), on_device)


def test_a_device_digest_does_not_depend_on_its_neighbours():
    tensors = [torch.arange(size, dtype=torch.int16) for size in (5, 1, 300, 8)]
    assert fingerprint.digests(tensors, True) == [digest(tensor, True) for tensor in tensors]


@pytest.fixture
def small_buckets(monkeypatch):
    """So that a few hundred kilobytes meet every boundary."""
    monkeypatch.setattr(device_fingerprint, "BUCKET_BLOCKS", 4)
    monkeypatch.setattr(device_fingerprint, "BATCH_BLOCKS", 3)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.complex128])
def test_a_device_digest_does_not_depend_on_how_it_was_read(dtype, request):
    shapes = [(3, 1, 5), (7, 90, 52), (63, 65, 16), (1, 301, 499), (2, 3, 4), (11, 50, 31)]
    tensors = [(torch.rand(shape, generator=generator(0)) * 200).to(dtype) for shape in shapes]
    expected = [digest(tensor, True) for tensor in tensors]
    request.getfixturevalue("small_buckets")
    turned = [tensor.transpose(0, 2).contiguous().transpose(0, 2) for tensor in tensors]
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in tensors]
    assert fingerprint.digests(tensors + turned + shifted, True) == expected * 3


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_swaps_and_signs_show_across_rows_columns_and_blocks(dtype):
    a_word = 8 // dtype.itemsize
    values = torch.randn((4095 * 5 + 130) * a_word, generator=generator(1)).to(dtype)
    # No four of these are the corners of a rectangle, where two variants would share their sums.
    words = [0, 1, 64, 65, 67, 4093, 4095, 4096, 4095 * 3, 4095 * 4, 4095 * 5 + 129]
    variants = [values, -values, values.roll(65 * a_word), values.roll(4095 * a_word)]
    for pair in itertools.combinations([(word + 1) * a_word - 1 for word in words], 2):
        pair, swapped, flipped = list(pair), values.clone(), values.clone()
        swapped[pair], flipped[pair] = values[pair[::-1]], -values[pair]
        variants += [flipped] if torch.equal(swapped, values) else [swapped, flipped]
    assert len(set(fingerprint.digests(variants, True))) == len(variants)


@pytest.mark.parametrize("size", [2, 64, 130, 4095, 8190])
def test_negating_float64_shows_at_any_size(size):
    for values in (torch.zeros(size).double(), torch.randn(size, generator=generator(2)).double()):
        assert digest(values, True) != digest(-values, True)


@pytest.mark.parametrize("megabytes", [1, 5.6, 8.4, 1000])
def test_a_billion_parameters_take_under_2000_kernels(megabytes, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.digests import kernels_for_a_billion

    assert 0 < kernels_for_a_billion(megabytes) < 2000


@given(st.integers(0, 209), st.integers(1, 250), st.integers(1, 9))
def test_block_digests_are_those_of_the_flat_slices(start, length, blocks):
    tensor = torch.arange(210.0).view(2, 3, 5, 7).permute(2, 0, 3, 1)
    size, found = fingerprint.block_digests(tensor, start, start + length, blocks)
    assert found == fingerprint.digests(tensor.flatten()[start : start + length].split(size))
    assert len(found) <= blocks


def test_a_dtensor_is_its_local_shard(launch):
    distributed = pytest.importorskip("torch.distributed.tensor")

    def job():
        join_group()
        whole, mesh = torch.arange(24.0).view(6, 4), init_device_mesh("cpu", (2,))
        sharded = torch.nn.Parameter(distributed.distribute_tensor(whole, mesh, [distributed.Shard(0)]))
        mine = whole.chunk(2)[rank()]
        for on_device in (False, True):
            assert digest(sharded, on_device) == digest(mine, on_device)
        assert fingerprint.block_digests(sharded, 0, 24, 4) == fingerprint.block_digests(mine, 0, 24, 4)

    launch(job).finished()


class Wrapper(torch.Tensor):
    def __tensor_flatten__(self):
        return ["inner", "mesh"], None

    def detach(self):
        return self


@both_paths
def test_a_wrapper_may_name_parts_that_are_no_tensors(on_device):
    wrappers = [torch.zeros(2).as_subclass(Wrapper) for _ in range(3)]
    for wrapper, value in zip(wrappers, (1.0, 1.0, 2.0)):
        wrapper.inner, wrapper.mesh = torch.full((2,), value), object()
    first, same, other = fingerprint.digests(wrappers, on_device)
    assert first == same != other
