"""Imported PyTorch models compute what PyTorch does."""

import pytest
import torch
from evaluating import assert_close, normal, run
from torch import nn
from torch.nn import functional as F

from kernsmith import lang
from kernsmith.frontends.torch import from_pt2, from_torch
from kernsmith.ir.errors import Error
from kernsmith.ir.stage import Recurrence


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def tensor(*shape):
    return torch.from_numpy(normal(*shape))


def check(module, model, *args, **sizes):
    with torch.no_grad():
        expected = model(*args)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    got = run(module, *(arg.numpy() for arg in args), **sizes)
    for position, (result, wanted) in enumerate(zip(got if len(expected) > 1 else [got], expected, strict=True)):
        assert f"torch.{module.outputs[position].dtype}" == str(wanted.dtype), position
        assert_close(result, wanted.numpy(), 1e-4)


def arithmetic(x):
    n, y = (x * 5).int(), x[0] + 3
    return [
        *(f(x) for f in (torch.erf, torch.round, torch.exp2, F.silu, F.mish, F.hardswish, F.relu6, F.selu, F.softplus)),
        *(f(x, y) for f in (torch.maximum, torch.remainder, torch.fmod, torch.ge, torch.logical_xor)),
        *(torch.div(a, -3, rounding_mode=mode) for a in (n, x * 9) for mode in (None, "floor", "trunc")),
        torch.add(x, y, alpha=2),
        1 - x,
        2**x,
        n**2,
        n.sqrt().nan_to_num(),
        n * torch.tensor(2),
        (n & 3) + (n > 0),
        x.clamp(min=y - 3),
        x.masked_fill(x > 0, -torch.inf),
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.2),
        y.log10(),
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        torch.atan2(x, x.flip(0)),
        torch.atan2(x.round(), x.flip(0).round() / (x > -1)).nan_to_num(7),
        torch.bucketize(x.round(), torch.tensor([-1, 0, 0.5])),
        torch.searchsorted(x.sort()[0], x, right=True),
    ]


def reductions(x):
    return [
        *(f(x, 1) for f in (torch.sum, torch.mean, torch.prod, torch.amax, torch.argmin, torch.cumsum, torch.var)),
        *(f(x, -1) for f in (torch.softmax, torch.log_softmax, torch.logsumexp, torch.std)),
        *x.max(1, keepdim=True),
        *x.topk(2),
        *x.sort(1),
        x.min(),
        (x > 0).sum(),
        (x > -1).all(1),
        F.normalize(x),
    ]


def movement(x):
    rows, columns = torch.tensor([[2, 0], [-1, 1]]), torch.tensor([1, 3])
    edited = x.clone()
    edited[:, 1:3] = 7
    edited[1, :, ::2] = x[0, :, 1::2]
    edited[edited < -1] = 0
    edited[:, [0, 2], columns] += 1
    return [
        edited,
        x[:, rows, columns],
        x[columns % 2, :, columns],
        x[-1, ::2, None].transpose(0, 2).reshape(-1),
        torch.cat([x, x.flip(1).long()], 1),
        torch.stack(x.chunk(2, -1)),
        x.repeat(2, 1, 1, 2),
        x.roll((1, -5), (2, 1)),
        x.roll(50),
        x.unfold(1, 2, 2),
        x.gather(2, x.argsort(2)),
        x.scatter_add(1, torch.zeros(2, 2, 6, dtype=torch.long), x),
        x.scatter_reduce(1, torch.zeros(2, 2, 6, dtype=torch.long), x - 5, "amax", include_self=False),
        x.masked_scatter(x[0] > 0, -x),
        x.tril(1) + torch.arange(6) * torch.ones_like(x),
        x.diagonal(1, 1, 2),
        F.pad(x, (1, 2), "reflect"),
        F.pad(x, (1, -2, 0, 1), value=3),
        F.one_hot(columns, 5) * x[0, 0, 0],
    ]


def layers(x):
    w, c, image = x.new_ones(4, 2, 3, 3).cumsum(2), x[0, :, 0], x.reshape(1, 4, 3, 4).repeat(1, 1, 3, 2)
    heads = x.reshape(1, 4, 3, 4)
    return [
        F.conv2d(image, w, c, (2, 1), (1, 0), 2, groups=2),
        F.conv1d(x, w[:, :1, 0], padding="same", groups=4),
        F.conv_transpose2d(image, w, None, 2, 1, 1),
        *F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image, (2, 3)),
        F.adaptive_avg_pool2d(image, 1),
        F.batch_norm(image, c, c * c, c, -c),
        F.instance_norm(image),
        F.group_norm(image, 2, c, c),
        F.layer_norm(x, (4, 6), x[0], x[1]),
        F.rms_norm(x, (6,)),
        *(F.interpolate(image, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(image, (5, 11), mode="bilinear", align_corners=True),
        *(F.interpolate(image, (4, 11), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        torch.cdist(x, x.flip(0), 1),
        F.grid_sample(image, x.reshape(1, 4, 6, 2), align_corners=False),
        F.pixel_shuffle(image, 2),
        F.scaled_dot_product_attention(heads[:, :, :2], heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(heads, heads, heads, heads[..., :3] > 0, scale=0.3),
        torch.addmm(c, x[0], x[1].T, beta=2, alpha=3),
        torch.einsum("bij,bkj->bik", x, x),
        F.linear(x, x[0], c),
    ]


def rarer(x):
    table, holes = x.reshape(8, 6), x.masked_fill(x > 1, torch.nan)
    words, starts = torch.tensor([3, 0, 7, 7, 1, 2]), torch.tensor([0, 2, 2, 5, 6])
    return [
        *torch.var_mean(x, 1),
        *holes.median(1),
        x.median(),
        torch.fmax(holes, holes.flip(2)),
        torch.hypot(x.relu() * 1e30, x.flip(0).relu() * 1e30) / 1e30,
        torch.histc(x.round(), 3, -1, 1),
        torch.addmv(x[0, :, 0], x[0], x[1, 0]),
        F.adaptive_max_pool2d(x, (3, 2)),
        F.bilinear(x[0], x[1, :, :4], x.transpose(1, 2), x[:, 0, 0]),
        *(F.embedding_bag(words, table, starts, mode=mode, padding_idx=2) for mode in ("mean", "max")),
        F.embedding_bag(words, table, starts, mode="sum", per_sample_weights=table[0], include_last_offset=True),
    ]


TURNS = torch.polar(torch.ones(4, 3), torch.arange(12.0).reshape(4, 3))


def complex_numbers(x):
    z, spectrum = torch.view_as_complex(x.reshape(2, 4, 3, 2)), torch.fft.rfft2(x, norm="ortho")
    kept = torch.zeros_like(spectrum)
    kept[:, :3, :3] = torch.einsum("bij,ik->bkj", spectrum[..., :3], TURNS)
    results = [
        z * TURNS.conj() + x[..., :3] - 2j,
        torch.cat([z / (z.flip(0) + 3), z * 1j / 2, x[..., :1]], -1),
        torch.where(x[..., :3] > 0, z.exp(), torch.polar(z.abs(), 2 * z.angle())),
        torch.fft.ifft(torch.fft.fft2(z), norm="forward").sum(0),
        torch.stft(x.reshape(2, 24), 8, 3, window=torch.hann_window(8), return_complex=True),
    ]
    return [*map(torch.view_as_real, results), torch.fft.irfft2(kept, (4, 7)), (z @ TURNS.T).imag]


@pytest.mark.parametrize("function", [arithmetic, reductions, movement, layers, rarer, complex_numbers])
def test_operators(function):
    model, x = Function(function), tensor(2, 4, 6)
    check(from_torch(model, (x,)), model, x)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output, last = self.layer(x)
        return output, *(last if isinstance(last, tuple) else [last])


@pytest.mark.parametrize(
    ("kind", "options", "loops"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, 4),
        (nn.GRU, {}, 1),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}, 1),
        (nn.LSTM, {"proj_size": 2}, 0),
    ],
)
def test_recurrent_layers_stay_loops(kind, options, loops):
    torch.manual_seed(0)
    model, x = Recurrent(kind(6, 5, **options)), tensor(2, 3, 6)
    check(module := from_torch(model, (x,)), model, x)
    assert sum(isinstance(node, Recurrence) for node in module.nodes) == loops


def test_a_program_that_is_already_decomposed():
    model, x = nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.Linear(6, 3), nn.SiLU()), tensor(2, 4, 6)
    check(from_torch(torch.export.export(model, (x,)).run_decompositions()), model, x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.places = nn.Embedding(20, 8), nn.Parameter(torch.randn(16, 8))
        self.mixer, self.head = nn.Linear(8, 24), nn.Linear(8, 3)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.embedding(ids) + self.places[:length]
        q, k, v = self.mixer(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).reshape(batch, length, 8)
        return self.head(y[:, -1]), y.sum(1) / length


def tokens(batch, length):
    ids = torch.arange(batch * length).reshape(batch, length) * 7 % 20
    return ids, ids % 3 != 1


def test_one_module_serves_every_size():
    model, shape = Encoder(), (lang.dim("batch", max=4), lang.dim("length", max=16))
    module = from_torch(model, tokens(2, 5), shapes={"ids": shape, "mask": shape})
    assert (module.input_names, module.output_names) == (("ids", "mask"), ("output_0", "output_1"))
    for batch, length in [(1, 1), (3, 7), (4, 16)]:
        check(module, model, *tokens(batch, length), batch=batch, length=length)


def test_a_saved_program_with_an_open_size(tmp_path):
    model, path, rows = nn.Linear(3, 2), tmp_path / "a model.pt2", torch.export.Dim("rows", min=4)
    torch.export.save(torch.export.export(model, (tensor(5, 3),), dynamic_shapes=({0: rows},)), path)
    check(from_pt2(path, dims={"input.0": 9}), model, tensor(9, 3))
    for dims, words in [({}, "input.0 is left open"), ({"input.0": 3}, "range 4"), ({"rows": 9}, "input.0, input.1")]:
        with pytest.raises(Error, match=words):
            from_pt2(path, dims)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(Error, match=r"a model\.pt2.*truncated"):
        from_pt2(path)


def test_bfloat16_weights_keep_their_type():
    model = nn.Linear(3, 2).bfloat16()
    weight = next(iter(from_torch(model, tensor(1, 3).bfloat16()).constants.values()))
    assert weight.dtype.name == "bfloat16"
    assert weight.astype("float32").tolist() == model.weight.tolist()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Function(lambda x: x.lgamma() + x.digamma().lgamma()), r"lgamma.default \(2 times\), digamma"),
        (Function(lambda x: x[x > 0]), "depends on data"),
        (Function(lambda x: x.add_(1)), "changes 'x' in place"),
        (Function(lambda x: x if x.sum() > 0 else -x), "cannot trace"),
        (nn.BatchNorm1d(3), r"call \.eval\(\)"),
        (Function(torch.fft.fft), "torch.view_as_real"),
        (Function(lambda x: torch.fft.fft(x).log().real), "log.default of complex numbers"),
        (nn.Dropout(), r"Call \.eval\(\)"),
        (torch.relu, "takes a torch.nn.Module"),
    ],
)
def test_what_cannot_be_imported_is_explained(model, words):
    with pytest.raises(Error, match=words):
        from_torch(model, (tensor(2, 3),))


class Joined(nn.Module):
    def forward(self, old, new, mask):
        both = torch.cat([old, new]) * mask
        return -both if old.shape[0] % 4 == 0 else both


def test_a_size_may_be_a_sum_and_a_test_of_one_must_come_out_one_way():
    new = lang.dim("new", max=8)

    def imported(old):
        shapes = {"old": (old,), "new": (new,), "mask": (old + new,)}
        return from_torch(Joined(), (tensor(8), tensor(3), tensor(11)), shapes=shapes)

    check(imported(4 * lang.dim("groups", min=1, max=5)), Joined(), tensor(12), tensor(1), tensor(13), groups=3, new=1)
    with pytest.raises(Error, match=r"traced where .*fails with old\.0 = 2"):
        imported(lang.dim("old", max=20))
