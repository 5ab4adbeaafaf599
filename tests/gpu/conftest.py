import pytest
import torch


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    """Return the CUDA device, with Triton and CUDA graphs disabled unless the test also requests `fast`."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setenv("PSEUDOSIG_TRITON", "0")
    monkeypatch.setenv("PSEUDOSIG_CUDA_GRAPHS", "0")
    return "cuda:0"


@pytest.fixture
def fast(cuda, monkeypatch):
    """Restore the defaults: Triton kernels and CUDA graphs."""
    monkeypatch.delenv("PSEUDOSIG_TRITON")
    monkeypatch.delenv("PSEUDOSIG_CUDA_GRAPHS")
