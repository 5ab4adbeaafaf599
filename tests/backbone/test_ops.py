import numpy as np
import pytest
import torch

from pseudosig_cli.backbone import ops, registry
from pseudosig_cli.backbone.ops import cpu, linear, reference, torch_compat

from .test_neighbors import CASES, build_graph, load_qm9_sample

OPS = ["convolve", "vector_convolve", "angular_convolve"]


def make_inputs(op, graph, width, degrees=7, roots=6):
    atoms = len(graph.numbers)
    edges = graph.edge_count
    knots = len(ops.get_spline_knots(graph.cutoff))
    shapes = {
        "convolve": [(atoms, width), (knots, width)],
        "vector_convolve": [(atoms, 3, width), (atoms, 3, width), (knots, 3, width)],
        "angular_convolve": [(edges, width), (edges, degrees, roots), (degrees, roots, width)],
    }[op]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=graph.positions.device, requires_grad=True) for shape in shapes]
    if op == "angular_convolve":
        inputs[1].requires_grad_(False)
    return inputs


def compute_outputs_and_gradients(function, op, graph, inputs):
    """Return the unpadded outputs, and the gradients of a randomly weighted sum of them."""
    outputs = function(graph, *inputs)
    unpadded_count = graph.edge_offsets[-1] if op == "angular_convolve" else graph.offsets[-2]
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert all(output.isfinite().all() for output in outputs)
    outputs = [output[:unpadded_count] for output in outputs]
    torch.manual_seed(1)
    total = sum((output * torch.randn(output.shape).to(output)).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(total, [tensor for tensor in inputs if tensor.requires_grad])]


def assert_all_close(actual, expected, tolerance=2e-5):
    """`tolerance` is relative to each tensor's largest absolute value."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        scale = expected_tensor.abs().max().item() if expected_tensor.numel() else 0
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=0, atol=tolerance * scale)


def assert_matches_reference(kernels, op, graph, width, **sizes):
    inputs = make_inputs(op, graph, width, **sizes)
    assert ops._select_kernels(inputs[0]) is kernels
    assert_all_close(
        compute_outputs_and_gradients(getattr(ops, op), op, graph, inputs),
        compute_outputs_and_gradients(getattr(reference, op), op, graph, inputs),
    )


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("op", OPS)
def test_cpu_kernels_match_reference(op, case, thread_count):
    assert_matches_reference(cpu, op, build_graph(CASES[case]()), 32)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("op", OPS)
def test_cpu_kernels_match_reference_on_wide_features(op, width, thread_count):
    assert_matches_reference(cpu, op, build_graph(CASES["qm9"]()), width)


@pytest.mark.parametrize("width", [32, 96])
@pytest.mark.parametrize("op", ["append_norms", "apply_gates"])
def test_update_kernels_match_reference(op, width, thread_count):
    torch.manual_seed(0)
    scalars, vectors, gates = (torch.randn(37, *shape) for shape in [(width,), (3, width), (3, width)])
    projections = torch.randn(37, 3, 2 * width)
    projections[0] = 0  # an isolated atom
    inputs = [scalars, projections] if op == "append_norms" else [scalars, vectors, projections, gates]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    results = []
    for module in (ops, reference):
        outputs = getattr(module, op)(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        results.append([*outputs, *torch.autograd.grad(outputs, inputs, [torch.randn_like(out) for out in outputs])])
    assert type(results[0][0].grad_fn) is not type(results[1][0].grad_fn)
    assert_all_close(*results)


@pytest.mark.parametrize("degrees", [1, 2])
def test_angular_kernel_with_low_degree_count(degrees):
    assert_matches_reference(cpu, "angular_convolve", build_graph(CASES["qm9"]()), 32, degrees=degrees, roots=1)


@pytest.mark.parametrize("op", OPS)
def test_cpu_kernels_are_deterministic(op, thread_count):
    graph = build_graph(load_qm9_sample().take(np.arange(32)))
    inputs = make_inputs(op, graph, 32)
    assert_all_close(
        *(compute_outputs_and_gradients(getattr(ops, op), op, graph, inputs) for _ in range(2)), tolerance=0
    )


@pytest.mark.parametrize(("width", "dtype"), [(20, torch.float32), (32, torch.float64)])
def test_unsupported_width_or_dtype_uses_reference(width, dtype):
    graph = build_graph(CASES["qm9"]())
    inputs = [tensor.to(dtype) for tensor in make_inputs("convolve", graph, width)]
    assert torch.equal(ops.convolve(graph, *inputs), reference.convolve(graph, *inputs))


def test_kernels_accept_strided_inputs():
    graph = build_graph(CASES["qm9"]())
    inputs = [tensor[:, ::2] for tensor in make_inputs("convolve", graph, 64)]
    assert_all_close(
        compute_outputs_and_gradients(ops.convolve, "convolve", graph, inputs),
        compute_outputs_and_gradients(reference.convolve, "convolve", graph, inputs),
    )


def test_reference_angular_convolve_matches_triplet_sum():
    graph = build_graph(CASES["distant fragments"]())
    messages, radial, weight = (tensor.detach() for tensor in make_inputs("angular_convolve", graph, 4))
    source, target = graph.edge_index[:, : graph.edge_offsets[-1]]
    ji, kj = torch.nonzero((source[:, None] == target) & (target[:, None] != source), as_tuple=True)
    cosines = (graph.directions[ji] * graph.directions[kj]).sum(1)
    legendre = torch.from_numpy(np.polynomial.legendre.legvander(cosines.numpy(), 6))
    terms = messages[kj] * torch.einsum("tl,tln,lnf->tf", legendre, radial[kj], weight)
    expected = torch.zeros_like(messages).index_add(0, ji, terms)
    assert_all_close([reference.angular_convolve(graph, messages, radial, weight)], [expected])


@pytest.mark.parametrize("cutoff", [5.0, 3.33])
def test_lookup_matches_sampled_function(cutoff):
    def radial(distances):
        return torch.sin(distances[:, None] * torch.tensor([1.0, 2.0, 3.0])) * torch.exp(-distances / 4)[:, None]

    graph = build_graph(load_qm9_sample().take(np.arange(32)), cutoff=cutoff)
    actual = ops.lookup(graph, radial(ops.get_spline_knots(cutoff)).float())
    assert_all_close([actual], [radial(graph.distances.clamp(max=cutoff))], tolerance=1e-5)


def test_gaussian_basis_matches_exact_values():
    graph = build_graph(load_qm9_sample().take(np.arange(32)))
    basis, envelope = ops.gaussian_basis(5.0, 25)
    distances = graph.distances[:, None]
    expected = torch.exp(-0.5 * ((distances - torch.linspace(0, 5, 25)) / (5 / 24)) ** 2)
    expected *= torch.cos(distances * torch.pi / 10) ** 2
    assert_all_close([ops.lookup(graph, basis * envelope)], [expected], tolerance=1.5e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch_shape", [(8,), (256,), (1025,), (400, 3)], ids=str)
@pytest.mark.parametrize("widths", [(32, 64), (128, 128), (6, 1)], ids=str)
def test_linear_matches_torch(monkeypatch, widths, batch_shape, bias, thread_count):
    monkeypatch.setattr(linear, "ONEDNN_MIN_ROWS", 256)
    monkeypatch.setattr(linear, "ONEDNN_WEIGHT_GRADIENT_MIN_ROWS", 1024)
    torch.manual_seed(0)
    layer = ops.Linear(*widths, bias)
    x = torch.randn(*batch_shape, 2 * widths[0], requires_grad=True)[..., ::2]
    gradient = torch.rand(*batch_shape, widths[1])
    actual, expected = (
        [out, *torch.autograd.grad(out, [x, *layer.parameters()], gradient)]
        for out in (layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    )
    assert_all_close(actual, expected)


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("triton_flag", [None, "0", "1"])
@pytest.mark.parametrize("graphs_flag", [None, "0", "1"])
def test_triton_and_cuda_graph_flags_are_independent(monkeypatch, is_installed, triton_flag, graphs_flag):
    for name, value in {"PSEUDOSIG_TRITON": triton_flag, "PSEUDOSIG_CUDA_GRAPHS": graphs_flag}.items():
        monkeypatch.delenv(name, raising=False)
        if value:
            monkeypatch.setenv(name, value)
    monkeypatch.setattr(ops, "_is_triton_available", lambda: is_installed)
    assert ops.is_triton_enabled() is (is_installed and triton_flag != "0")
    assert ops.is_cuda_graph_enabled() is (graphs_flag != "0")


@pytest.mark.parametrize(("has_package", "has_compiler"), [(True, True), (True, False), (False, True)])
def test_triton_requires_package_and_compiler(monkeypatch, has_package, has_compiler):
    monkeypatch.setattr(ops, "find_spec", lambda name: object() if has_package else None)
    monkeypatch.setattr(ops.shutil, "which", lambda name: name if has_compiler else None)
    assert ops._is_triton_available.__wrapped__() is (has_package and has_compiler)


@pytest.mark.parametrize("has_triton", [True, False])
def test_only_dimenetpp_requires_triton_for_capture(monkeypatch, has_triton):
    monkeypatch.setattr(ops, "is_triton_enabled", lambda: has_triton)
    for name, expected in {"schnet": True, "painn": True, "dimenetpp": has_triton}.items():
        _, spec = registry.find_backbone(name)
        assert spec.build(spec.config(features=32)).capturable is expected


def test_torch_compat_fallbacks_match_private_calls(monkeypatch):
    def compute_results():
        torch.manual_seed(0)
        tensors = [torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)]
        torch_compat.multiply_in_place(tensors, torch.tensor(0.3))
        torch_compat.subtract_in_place(tensors, [torch.randn_like(tensor) for tensor in tensors])
        return [*tensors, torch_compat.apply_onednn_linear(*tensors)]

    expected = compute_results()
    monkeypatch.setattr(torch_compat, "HAS_ONEDNN_LINEAR", False)
    monkeypatch.delattr(torch, "_foreach_mul_")
    monkeypatch.delattr(torch, "_foreach_sub_")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert_all_close(compute_results(), expected, tolerance=1e-6)
    assert not torch_compat.has_native_bfloat16(torch.device("cpu"))


def test_shifted_softplus_matches_torch():
    x = torch.cat([torch.linspace(-120, 120, 100_001), torch.tensor([1e30, -1e30])]).requires_grad_()
    actual = ops.shifted_softplus(x)
    expected = torch.nn.functional.softplus(x.double()) - np.log(2)
    torch.testing.assert_close(actual, expected.float(), rtol=3e-7, atol=3e-7)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x)[0], x.sigmoid())
    assert ops.shifted_softplus(torch.tensor([torch.nan])).isnan()
