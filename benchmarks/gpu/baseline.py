"""A bf16 step of a Llama with no host work: cuBLAS and the fastest fused attention, in one CUDA graph.

Its cache is not paged, and each thing between two of those is one fused kernel. It needs PyTorch.
"""

import json
import sys
from contextlib import suppress

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel


@triton.jit
def add_norm(residual, added, gains, out, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + column
    gain, total = tl.load(gains + column), tl.load(residual + at) + tl.load(added + at)
    tl.store(residual + at, total)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + 1e-5) * gain)


@triton.jit
def rope_and_cache(
    qkv, table, queries, cache, new, length, Q: tl.constexpr, KV: tl.constexpr, D: tl.constexpr
):
    row, d = tl.program_id(0), tl.arange(0, D // 2)[None, :]
    head, position = tl.program_id(1) * KV + tl.arange(0, KV)[:, None], length - new + row % new
    source = qkv + (row * (Q + 2 * KV) + head) * D + d
    a, b = tl.load(source).to(tl.float32), tl.load(source + D // 2).to(tl.float32)
    cos = tl.where(head < Q + KV, tl.load(table + position * D + d), 1.0)
    sin = tl.where(head < Q + KV, tl.load(table + position * D + D // 2 + d), 0.0)
    if tl.program_id(1) * KV < Q:
        target = queries + (row * Q + head) * D + d
    else:
        target = cache + ((row // new * 2 * KV + head - Q) * length + position) * D + d
    tl.store(target, a * cos - b * sin)
    tl.store(target + D // 2, b * cos + a * sin)


@triton.jit
def silu_and_mul(both, out, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * width + at).to(tl.float32)
    tl.store(out + row * width + at, gate * tl.sigmoid(gate) * tl.load(both + (2 * row + 1) * width + at))


def normal(*shape: int, deviation: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, deviation)


def replay_seconds(step) -> float:
    step()
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(32)]
    with torch.cuda.graph(graph):
        step()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return marks[1].elapsed_time(marks[-1]) / (len(marks) - 2) / 1e3


class Llama:
    def __init__(self, config: dict) -> None:
        self.width, self.hidden = width, hidden = config["hidden_size"], config["intermediate_size"]
        self.heads = q, kv, d = [
            config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
        ]
        shapes = ((q + 2 * kv) * d, width), (width, q * d), (2 * hidden, width), (width, hidden)
        self.layers = [
            [normal(*shape, deviation=0.015) for shape in shapes] for _ in range(config["num_hidden_layers"])
        ]
        self.embedding, self.head = normal(2, config["vocab_size"], width, deviation=0.015)

    def seconds(self, streams: int, depth: int, new: int) -> float:
        """For `new` tokens of each stream, after `depth` cached ones."""
        (q, kv, d), rows, length = self.heads, streams * new, depth + new
        caches, tokens = normal(len(self.layers), streams, 2, kv, length, d), torch.randint(9999, (rows,))
        x, queries, hidden = normal(rows, self.width), normal(rows, q * d), normal(rows, self.hidden)
        residual, gains, table = x.float(), torch.ones(self.width), torch.rand(length, d)

        def norm(added: torch.Tensor) -> None:
            add_norm[rows,](residual, added, gains, x, self.width, num_warps=8)

        def step(folds: bool) -> torch.Tensor:
            norm(self.embedding[tokens])
            for (qkv, output, gate_up, down), cache in zip(self.layers, caches, strict=True):
                rope_and_cache[rows, q // kv + 2](x @ qkv.T, table, queries, cache, new, length, q, kv, d)
                # Folded, the queries that share a KV head pose as rows of one head.
                heads = (
                    queries.view(streams, kv, -1, d)
                    if folds
                    else queries.view(streams, new, q, d).transpose(1, 2)
                )
                mixed = torch.nn.functional.scaled_dot_product_attention(
                    heads, cache[:, 0], cache[:, 1], is_causal=new > 1, enable_gqa=True
                )
                norm((mixed if folds else mixed.transpose(1, 2)).reshape(rows, -1) @ output.T)
                silu_and_mul[rows, self.hidden // 2048](x @ gate_up.T, hidden, self.hidden, 2048)
                norm(hidden @ down.T)
            return (x[new - 1 :: new] @ self.head.T).argmax(1)

        times = []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            for folds in {False, new == 1}:
                with suppress(RuntimeError), sdpa_kernel(backend):  # A card may lack one.
                    times.append(replay_seconds(lambda folds=folds: step(folds)))
        return min(times)


if __name__ == "__main__":
    number, config, works = json.loads(sys.argv[1])
    torch.cuda.set_device(number)
    torch.set_default_device("cuda")
    llama = Llama(config)
    print(json.dumps([llama.seconds(*work) for work in works]))
