"""Real CUDA tensor objects over made-up device addresses, so that no GPU is needed."""
import itertools
import math

import torch
from truth import held, idle

ADDRESSES = itertools.count(0x7E0000000000, 1 << 30)


def cuda_tensor(shape, dtype):
    device, address, size = torch.device("cuda:0"), next(ADDRESSES), math.prod(shape) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    strides = torch.empty(shape, device="meta").stride()
    described = {"nbytes": size, "data_ptr": address, "size": shape, "stride": strides, "storage_offset": 0}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata({**described, "dtype": dtype, "device": device}, storage)


def main():
    with held(path="logits", gpu_bytes=200 * 8 * 128 * 32000 * 2, shape=[8, 128, 32000], dtype="bfloat16"):
        logits = [cuda_tensor((8, 128, 32000), torch.bfloat16) for _ in range(200)]
    with held(path="kv_cache", gpu_bytes=64 * 4096 * 1024 * 4, shape=[4096, 1024], dtype="float32"):
        kv_cache = {layer: [cuda_tensor((4096, 1024), torch.float32) for _ in "kv"] for layer in range(32)}
    idle()
    return logits, kv_cache


main()
