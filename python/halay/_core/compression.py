"""Horovod's compressors. In an allreduce the library runs the built-in ones and sums in float32."""

from typing import Any


class Compressor:
    """compress returns the tensor to send, and a `ctx` that decompress gets with the result."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class NoneCompressor(Compressor):
    pass


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        if "float" not in str(tensor.dtype):
            return tensor, tensor.dtype
        return tensor.half() if hasattr(tensor, "half") else tensor.astype("float16"), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.to(ctx) if hasattr(tensor, "to") else tensor.astype(ctx)


class BF16Compressor(Compressor):
    """Only an allreduce rounds to bfloat16. Other collectives send the tensor unchanged."""


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


# The halay_compression value of each built-in compressor.
COMPRESSION_CODES: dict[object, int] = {NoneCompressor: 0, FP16Compressor: 1, BF16Compressor: 2}
