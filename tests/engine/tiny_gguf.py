"""Writes a two-layer Llama for llama.cpp, whose weights are all zero."""

import math
import struct

WIDTH, LAYERS = 128, 2
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
ALIGNMENT = 32
# GGUF's numbers for the types of values.
TYPES, ARRAY = {int: 4, float: 6, str: 8}, 9
SIGNED = 5
UNKNOWN, CONTROL, BYTE = 2, 3, 6


def packed(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value)) + value.encode()
    if isinstance(value, list):
        kind = SIGNED if type(value[0]) is int else TYPES[type(value[0])]
        return struct.pack("<IQ", kind, len(value)) + b"".join(map(packed, value))
    return struct.pack("<I" if type(value) is int else "<f", value)


def write_gguf(path):
    fields = {
        "general.architecture": "llama",
        "llama.context_length": 256,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.block_count": LAYERS,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256],
    }
    shapes = {"token_embd": (WIDTH, len(TOKENS)), "output_norm": (WIDTH,)}
    for layer in range(LAYERS):
        matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
        shapes |= {f"blk.{layer}.{name}": (WIDTH, WIDTH) for name in matrices}
        shapes |= {f"blk.{layer}.{name}": (WIDTH,) for name in ("attn_norm", "ffn_norm")}
    head, size = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(fields)), 0
    for name, value in fields.items():
        head += packed(name) + packed(TYPES.get(type(value), ARRAY)) + packed(value)
    for name, shape in shapes.items():
        head += packed(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, size)
        size += 4 * math.prod(shape)
    path.write_bytes(head + bytes(-len(head) % ALIGNMENT + size))
