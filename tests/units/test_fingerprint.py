import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddp_guard.runtime import fingerprint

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


def test_the_device_path_hands_the_host_one_number_a_tensor(monkeypatch):
    read, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: read.append(tensor.numel()) or tolist(tensor))
    monkeypatch.setattr(fingerprint, "_memory", None)
    fingerprint.digests([torch.ones(1000), torch.ones(7), torch.ones(30, 30).T], as_on_device=True)
    assert read == [3]
