import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distgan.config.model import NetworkSettings
from distgan.models.layers import Attention, Conv, Embedding, Linear, area_resize, box
from distgan.models.normalisation import ConditionalBatchNorm, PlainBatchNorm, modulations, take_standing_statistics
from distgan.models.spectral import converge_spectral_vectors, weighted_layers
from distgan.runtime.groups import BatchGroup

SPECTRAL, PLAIN = NetworkSettings(), NetworkSettings(spectral_norm=False)


def randomised(module):
    torch.manual_seed(0)
    for value in module.double().parameters():
        torch.nn.init.normal_(value)
    converge_spectral_vectors(module, 500)
    return module


def normalised(layer):
    return layer.weight / torch.linalg.svdvals(layer.weight.flatten(1))[0]


def assert_same_function(ours, plain, inputs):
    assert_close(ours, plain, rtol=1e-9, atol=1e-9)
    probe = torch.randn_like(plain)
    assert_close(*(torch.autograd.grad(output, inputs, probe) for output in (ours, plain)), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("side", [(6, 6), (7, 5)])
@pytest.mark.parametrize("resample", [None, "up", "down"])
@pytest.mark.parametrize(("size", "wide"), [(1, 100), (3, 100), (3, 1)])
def test_a_folded_convolution_equals_its_plain_form(size, wide, resample, side, monkeypatch):
    monkeypatch.setattr("distgan.models.layers.WIDE", wide)
    layer = randomised(Conv(5, 4, size, SPECTRAL, resample))
    x = torch.randn(2, 5, *side, dtype=torch.float64, requires_grad=True)
    plain = F.interpolate(x, scale_factor=2) if resample == "up" else x
    plain = F.conv2d(plain, normalised(layer), layer.bias, padding=size // 2)
    plain = F.avg_pool2d(plain, 2) if resample == "down" else plain
    assert_same_function(layer(x), plain, [x, layer.weight, layer.bias])


@pytest.mark.parametrize("padding", [0, 1])
def test_the_box_has_two_derivatives_without_the_pooling_kernel_that_is_wrong_on_cuda(padding):
    x = torch.randn(1, 2, 4, 3, dtype=torch.float64).to(memory_format=torch.channels_last).requires_grad_()
    with torch.profiler.profile() as profile:
        assert torch.autograd.gradcheck(box, (x, padding)) and torch.autograd.gradgradcheck(box, (x, padding))
    assert {event.name for event in profile.events() if "pool" in event.name} == {"aten::avg_pool2d"}


@pytest.mark.parametrize("layer", [Linear(9, 5, SPECTRAL), Embedding(4, 7, SPECTRAL), Conv(3, 6, 3, SPECTRAL)])
def test_spectral_norm_agrees_with_an_svd(layer):
    layer = randomised(layer)
    assert_same_function(layer.kernel(), normalised(layer), [layer.weight])


@pytest.mark.parametrize("channels", [8, 256])
def test_orthogonal_weights_are_orthogonal(channels):
    layer = Conv(channels, channels, 3, PLAIN)
    layer.initialise("orthogonal")
    assert_close(layer.weight.flatten(1) @ layer.weight.flatten(1).T, torch.eye(channels))


def test_spectral_norm_stays_in_float32_under_autocast():
    layer = randomised(Conv(16, 16, 3, SPECTRAL)).float().eval()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = layer.kernel()
    assert torch.equal(under_autocast, layer.kernel())


def test_two_forward_passes_can_share_one_backward_pass():
    layer = Linear(4, 4, SPECTRAL)
    layer.initialise("normal")
    before = layer.u.clone()
    layer(layer(torch.ones(1, 4))).sum().backward()
    assert layer.weight.grad.isfinite().all() and not torch.equal(before, layer.u)


@pytest.mark.parametrize("as_on_cuda", [False, True])
@pytest.mark.parametrize("channels", [4, 24])
def test_attention_equals_the_formula_with_no_scale(channels, as_on_cuda, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", as_on_cuda)
    layer = randomised(Attention(channels, PLAIN))
    x = torch.randn(2, channels, 6, 6, dtype=torch.float64, requires_grad=True)
    query, key, value = (F.conv2d(x, conv.weight) for conv in (layer.query, layer.key, layer.value))
    weights = torch.einsum("ncq,nck->nqk", query.flatten(2), F.max_pool2d(key, 2).flatten(2)).softmax(2)
    attended = torch.einsum("nqk,nck->ncq", weights, F.max_pool2d(value, 2).flatten(2)).unflatten(2, (6, 6))
    plain = x + layer.gate * F.conv2d(attended, layer.output.weight)
    assert_same_function(layer(x), plain, [x, layer.gate, *(conv.weight for conv in weighted_layers(layer))])


@pytest.mark.parametrize("compiling", [False, True])
def test_each_group_has_its_own_statistics(compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    layer = randomised(PlainBatchNorm(3, 1e-5))
    x = torch.randn(6, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    parts = []
    for part in x.split(2):
        variance, mean = torch.var_mean(part, (0, 2, 3), correction=0, keepdim=True)
        parts.append((part - mean) / (variance + 1e-5).sqrt() * layer.gain[:, None, None] + layer.bias[:, None, None])
    assert_same_function(layer(x, None, BatchGroup(2)), torch.cat(parts), [x, layer.gain, layer.bias])


def test_standing_statistics_average_the_batches():
    layer = PlainBatchNorm(3, 1e-5).eval()
    batches = torch.randn(5, 8, 3, 4, 4) * 3 + 2
    take_standing_statistics(layer, [(batch,) for batch in batches])
    assert_close(layer.mean, batches.mean((0, 1, 3, 4)))
    assert_close(layer.variance, batches.var((1, 3, 4), correction=0).mean(0))
    assert not layer.training


def test_cuda_s_single_pass_rounds_as_the_plain_normalisation_does(monkeypatch):
    layer = randomised(PlainBatchNorm(3, 1e-5)).float().eval().requires_grad_(False)
    layer.mean.fill_(100)  # a shift in 16 bits would be off by a quarter
    x = (100 + torch.randn(2, 3, 4, 4)).bfloat16()
    plain = F.batch_norm(x.double(), layer.mean.double(), layer.variance.double(), layer.gain.double(), eps=1e-5)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.no_grad():
        assert_close(layer(x), (plain + layer.bias[:, None, None]).bfloat16())


@pytest.mark.parametrize("projection", [lambda n: Linear(5, n, SPECTRAL, bias=False), lambda n: Embedding(5, n, PLAIN)])
def test_a_block_s_modulations_are_those_of_each_layer_alone(projection, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    norms = randomised(torch.nn.ModuleList(ConditionalBatchNorm(channels, 1e-5, projection) for channels in (3, 4)))
    code = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    together, alone = modulations(norms, code), [norm.modulation(code) for norm in norms]
    joined = (torch.cat([part for pair in found for part in pair], 1) for found in (together, alone))
    assert_same_function(*joined, [code, *norms.parameters()])


@pytest.mark.parametrize("side", [(12, 12), (10, 7), (3, 3)])
def test_the_area_resize_is_torch_s(side):
    x = torch.randn(2, 3, *side, dtype=torch.float64, requires_grad=True)
    assert_same_function(area_resize(x, (4, 4)), F.interpolate(x, (4, 4), mode="area"), [x])
