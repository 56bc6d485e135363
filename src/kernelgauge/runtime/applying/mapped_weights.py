"""A checkpoint that is mapped into memory has its weights wherever they lie in the file."""

import torch

from kernelgauge.runtime.applying.fast_path import ALIGNMENT


def align_if_mapped(tensor: torch.Tensor) -> None:
    """Move such a weight into memory of torch's own, once. Else no kernel could ever get it."""
    if not (
        isinstance(tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    ):
        return
    storage = tensor.untyped_storage()
    is_whole = storage.nbytes() == tensor.nbytes and not storage.resizable()
    if is_whole and storage.data_ptr() % ALIGNMENT:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
