"""Horovod's compressors for TensorFlow, whose tensors have no method that casts them."""

from typing import Any

import tensorflow as tf

from halay._core import compression
from halay._core.compression import Compressor as Compressor
from halay._core.compression import NoneCompressor as NoneCompressor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = compression.BF16Compressor


_CODES = compression.COMPRESSION_CODES
_CODES[FP16Compressor] = _CODES[compression.FP16Compressor]
